"""Autograd's private view, version and graph-task state."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

_C: Any = torch._C

backward_id: Callable[[], int] = _C._current_graph_task_id
"""The running backward's number, or -1 outside one."""
running_node: Callable[[], Any] = _C._current_autograd_node
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
transforming: Callable[[], bool] = _C._are_functorch_transforms_active
"""Whether a `torch.func` transform is running."""
unobserved: Any = _C.DisableTorchFunction
"""A context in which no `TorchFunctionMode` sees ops."""
version: Callable[[Tensor], int] = _C.TensorBase._version.__get__
_base: Callable[[Tensor], Tensor | None] = _C.TensorBase._base.__get__


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    base = _base(tensor)
    return tensor if base is None else base


def alias_of(tensor: Tensor) -> Tensor:
    """Return a tensor of the same kind and attributes, on the same memory, that is not a view."""
    alias = tensor.detach()
    if type(alias) is not Tensor and _base(alias) is not None:  # `__torch_function__` made a view
        alias = Tensor._make_subclass(type(alias), alias)
    if tensor.__dict__:
        own = vars(alias)
        own.update({k: v for k, v in vars(tensor).items() if k not in own and "_gradwire" not in k})
    return alias


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that runs its own kernels, as `DTensor` is."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def pass_for_parameter(alias: Tensor) -> None:
    """Make `isinstance(alias, nn.Parameter)` true."""
    vars(alias)["_is_param"] = True


def memory_of(tensor: Tensor) -> int:
    """Return a number that names a plain tensor's memory, or 0 for any other kind of tensor."""
    with unobserved():
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        return int(tensor.untyped_storage()._cdata) if plain else 0


def node_number(node: Any) -> int:
    """Return when an autograd node was made, in its thread's order."""
    number: int = node._sequence_nr()
    return number


def will_run(node: Any) -> bool:
    """Whether the running backward reaches a node that is not a leaf's."""
    return bool(_C._will_engine_execute_node(node))


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` as the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """Return `function.apply` without the Python wrappers around its forward and backward.

    Only `torch.func` needs the first, and only a function that defines `vjp` the second.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


def adopt(tensor: Tensor, twin: Tensor) -> None:
    """Give `tensor` the history of `twin`, which is on the same memory. Nothing is copied."""
    layers = [tensor]
    while _C._functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(_C._functorch.get_unwrapped(layers[-1]))
    before = [version(layer) for layer in layers]
    plain = len(layers) == 1 and tensor.layout is torch.strided and not tensor.is_nested
    if plain and (tensor.shape, tensor.stride()) != (twin.shape, twin.stride()):
        tensor.as_strided_(twin.size(), twin.stride(), twin.storage_offset())  # as after `t_()`
    tensor.copy_(twin)
    _C._autograd._unsafe_set_version_counter(layers, before)
    tensor.grad_fn  # noqa: B018  A view notes the version at which its history was last read.


def allow_in_place(view: Tensor) -> None:
    """Let a view that an `autograd.Function` returned be changed in place."""
    _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


def version_witness(tensor: Tensor) -> Tensor:
    """Return a tensor that shares this one's version but keeps none of its memory alive."""
    with _C._DisableFuncTorch():
        witness = tensor.detach()
        if type(witness) is Tensor and witness.layout is torch.strided and not witness.is_nested:
            witness.data = witness.new_empty(0)
    return witness


def is_from_one_view_write(grad: Tensor) -> bool:
    """Whether a base's gradient came from an in-place op on a view of it, and nothing else.

    That op's node writes twice into a new tensor. A sum writes once more, or makes another.
    """
    return version(grad) == 2


def untransformed(tensor: Tensor) -> Tensor:
    """Return the plain tensor inside `torch.func`'s wrappers."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def in_recomputation() -> bool:
    """Whether the caller runs inside the recomputation of a `torch.utils.checkpoint`."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint" and (
            frame.f_code.co_name in ("backward", "unpack_hook")
        ):
            return True
        frame = frame.f_back
    return False
