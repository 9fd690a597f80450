"""Private parts of PyTorch's dispatch and autograd that routing relies on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

PASS_THROUGH = "RegisterPostBackwardFunction"


def registered_name(func: Any) -> str | None:
    """Return `namespace::name` for an operator under `torch.ops`, else `None`."""
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    if isinstance(func, torch._ops.OpOverloadPacket):
        return str(func._qualified_op_name)
    return None


def opened(func: FunctionType) -> Callable[..., Any]:
    """Copy one of PyTorch's Python functions so that a mode sees the ops inside it instead."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**func.__globals__, **dict.fromkeys(checks, _never)}
    scope["_check_key_padding_mask"] = _check_padding  # Dynamo cannot trace PyTorch's message
    del scope["__name__"]  # or Dynamo would look the globals up in the original module
    twin = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


def _check_padding(mask: Tensor, length: int, size: int) -> None:
    if mask.shape[0] != size or mask.shape[1] != length:
        raise AssertionError("key_padding_mask must have shape (batch size, key length)")


def _never(*_: Any) -> bool:
    return False


def off_the_stack(mode: object) -> AbstractContextManager[Any]:
    """Take a torch function mode off the stack for a block, if it is the innermost one."""
    on_top = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if on_top else nullcontext()


def running_function() -> str | None:
    """Return the name of the `autograd.Function` that is being applied, if any.

    `PASS_THROUGH` stands for that of FSDP, whose backward leaves gradients as they are.
    """
    # `Function.apply` turns forward-mode gradients off too; `no_grad` does not.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "_register_post_backward_hook":
            return PASS_THROUGH
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            name = code.co_qualname.removesuffix(".forward").rpartition(".")[2]
            return None if name == "CheckpointFunction" else str(name)
        frame = frame.f_back
    return "that returns its input"  # its forward has ended, and PyTorch is making a view


def transforms_active() -> bool:
    """Whether a `torch.func` transform is running."""
    return bool(torch._C._are_functorch_transforms_active())


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a count that each in-place change of `tensor` or an alias raises."""
    return 0 if tensor.is_inference() else tensor._version


def node_number(node: Any) -> int:
    """Return a node's place in the order in which its thread made nodes."""
    return int(node._sequence_nr())


def next_node_number() -> int:
    """Return the place of this thread's next node."""
    return torch._C._autograd._get_sequence_nr()


def run_early(node: Any) -> None:
    """Have the engine run `node` as soon as it is ready, as it does gradient accumulation."""
    node._set_sequence_nr(2**64 - 2)


def hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> Callable[[], None]:
    """Register a tensor hook ahead of those already there, and return what undoes that."""
    handle = tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
    hooks = tensor._backward_hooks
    assert hooks is not None
    # The engine reads insertion order, which `move_to_end` does not change.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    undo: Callable[[], None] = handle.remove
    return undo


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` as the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def recording() -> Iterator[None]:
    """Record gradients, also inside a custom operator, where autograd is switched off."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, key), False))
        stack.enter_context(torch.enable_grad())
        yield
