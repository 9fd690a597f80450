"""Make Dynamo show a torch function mode the ops that eager mode would show it.

Dynamo puts some ops straight into its graph: item assignment, iteration over a tensor, view
attributes, and any function that `torch.overrides` does not list, such as `F.pad`. Which ones
differs by release. The patches here, of `torch/_dynamo/variables/tensor.py` and `torch.py`, act
only while a mode of a registered class is being traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradwire.torch_compat.patching import Undo, patch_lock, wrap
from gradwire.torch_compat.registry import Registry

_patches: list[Undo] = []


def _unpatch_dynamo() -> None:
    while _patches:
        _patches.pop()()


# Patching needs Dynamo, which is slow to import, so that waits for `patch_dynamo`.
_mode_classes: Registry[type] = Registry(install=lambda: _unpatch_dynamo)


def show_every_op(mode_class: type, owner: object | None = None) -> Undo:
    """Have `patch_dynamo` serve modes of this class, until the undo or the end of `owner`."""
    return _mode_classes.add(mode_class, owner)


def patch_dynamo() -> None:
    """Patch Dynamo if it is not yet. Call this at trace time, before the first op to be shown."""
    if _patches:
        return
    handlers = _handlers()
    with patch_lock():
        if _mode_classes and not _patches:
            for cls, name, handler in handlers:
                _patches.append(wrap(cls, name, functools.partial(_try_first, handler)))


def traceable(func: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return what a mode should call, while Dynamo traces, for the op `func` of that name."""
    # The Dynamo of torch 2.13 cannot trace `Tensor.unflatten` (`torch/_tensor.py`) under a mode.
    return torch.unflatten if name == "unflatten" else func


def _try_first(
    handler: Callable[..., Any],
    inner: Callable[..., Any],
    variable: Any,
    tx: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `handler` in place of a method of Dynamo's. It declines by returning `None`."""
    state, classes = tx.symbolic_torch_function_state, tuple(_mode_classes.items())
    modes = state.mode_stack if state.torch_function_mode_enabled else ()
    applies = any(isinstance(getattr(mode, "value", None), classes) for mode in modes)
    result = handler(variable, tx, *args, **kwargs) if applies else None
    return inner(variable, tx, *args, **kwargs) if result is None else result


def _handlers() -> list[tuple[type, str, Callable[..., Any]]]:
    from torch._dynamo import variables

    kinds: Any = variables

    def call(tx: Any, function: Any, *args: Any) -> Any:
        given = [
            a if isinstance(a, kinds.VariableTracker) else kinds.ConstantVariable.create(a)
            for a in args
        ]
        return kinds.TorchInGraphFunctionVariable(function).call_function(tx, given, {})

    def has_tensor(value: Any) -> bool:
        if isinstance(value, (kinds.ListVariable, kinds.TupleVariable)):
            return any(map(has_tensor, value.items))
        return isinstance(value, kinds.TensorVariable)

    def takes_a_tensor(function: Any, tx: Any, args: Any, kwargs: Any) -> bool | None:
        return True if any(map(has_tensor, (*args, *kwargs.values()))) else None

    def power(x: Any, tx: Any, other: Any, *_: Any, reverse: bool = False) -> Any:
        return call(tx, torch.pow, *((other, x) if reverse else (x, other)))

    on_tensors: dict[str, Callable[..., Any]] = {
        "method_attr_T": lambda x, tx: call(tx, torch.permute, x, tuple(range(x.ndim))[::-1]),
        "method_attr_mT": lambda x, tx: call(tx, torch.transpose, x, -2, -1),
        "method_attr_H": lambda x, tx: call(tx, torch.adjoint, x),
        "method_attr_mH": lambda x, tx: call(tx, torch.adjoint, x),
        "method_attr_data": lambda x, tx: call(tx, torch.detach, x),
        "method_attr_real": lambda x, tx: call(tx, torch.real, x),
        "method_attr_imag": lambda x, tx: call(tx, torch.imag, x),
        "nb_absolute_impl": lambda x, tx: call(tx, torch.abs, x),
        "nb_power_impl": power,
        "mp_ass_subscript_impl": lambda x, tx, *args: x.call_method(tx, "__setitem__", [*args], {}),
        "unpack_var_sequence": lambda x, tx, idxes=None: list(call(tx, torch.unbind, x).items),
    }
    # Dynamo looks for a `method_attr_` by name, so it is worth adding one that it lacks.
    return [
        (kinds.TorchInGraphFunctionVariable, "torch_function_override_enabled", takes_a_tensor),
        *(
            (kinds.TensorVariable, name, handler)
            for name, handler in on_tensors.items()
            if name.startswith("method_attr_") or hasattr(kinds.TensorVariable, name)
        ),
    ]
