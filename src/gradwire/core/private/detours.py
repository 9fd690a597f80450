"""Make Dynamo show a torch function mode the ops that eager mode would show it.

Dynamo puts some ops straight into its graph: item assignment, iteration over a tensor, view
attributes, and any function that `torch.overrides` does not list, such as `F.pad`. Which ones
differs by release. The detours act only while a mode of the given class is being traced.
"""

from collections.abc import Callable
from typing import Any

import torch

_kinds: set[type] = set()


def _watched(tx: Any) -> bool:
    state = tx.symbolic_torch_function_state
    modes = state.mode_stack if state.torch_function_mode_enabled else ()
    return any(isinstance(getattr(mode, "value", None), tuple(_kinds)) for mode in modes)


def _divert(owner: type, name: str, detour: Callable[..., Any]) -> None:
    """Try `detour` before a method of Dynamo's, which may be missing. `None` declines."""
    plain = getattr(owner, name, lambda *_: None)

    def method(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        result = detour(self, tx, *args, **kwargs) if _watched(tx) else None
        return plain(self, tx, *args, **kwargs) if result is None else result

    setattr(owner, name, method)


def _install() -> None:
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

    def unlisted(function: Any, tx: Any, args: Any, kwargs: Any) -> bool | None:
        return True if any(map(has_tensor, (*args, *kwargs.values()))) else None

    def power(x: Any, tx: Any, other: Any, *_: Any, reverse: bool = False) -> Any:
        return call(tx, torch.pow, *((other, x) if reverse else (x, other)))

    detours: dict[str, Callable[..., Any]] = {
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
    for name, detour in detours.items():
        if name.startswith("method_attr_") or hasattr(kinds.TensorVariable, name):
            _divert(kinds.TensorVariable, name, detour)
    _divert(kinds.TorchInGraphFunctionVariable, "torch_function_override_enabled", unlisted)


def show_every_op(kind: type) -> None:
    """Call while Dynamo traces, before the first op that a mode of this class must see."""
    if not _kinds:
        _install()
    _kinds.add(kind)
