"""Learn from Dynamo what it knows of a tensor, and keep it out of eager code."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire.core.private.compiler import constant, with_side_effects

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
_seen = threading.local()
_HEADROOM = 700
OLD_DYNAMO = bool(torch.__version__ < "2.13")

set_frame_compiler: Callable[[Any], Any] = _frames.set_eval_frame
"""Set what compiles this thread's new frames (`None`: nothing), and return what did before."""


def inline_only(function: F) -> F:
    """Let Dynamo trace `function` as part of a caller, but never start a graph at it."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def _memory(fake: Any) -> int:
    is_plain = isinstance(fake, Tensor) and fake.layout is torch.strided
    return int(fake.untyped_storage()._cdata) if is_plain else id(fake)


def _look(context: Any) -> None:
    fake = context.get_local("tensor").as_fake()
    _seen.facts = (0 if fake.is_inference() else fake._version, _memory(fake))


@constant
def _facts() -> tuple[int, int]:
    facts: tuple[int, int] = _seen.facts
    return facts


def traced_version_and_memory(tensor: Tensor) -> tuple[int, int]:
    """While Dynamo traces, return the tensor's version and a number that names its memory."""
    from torch._dynamo.comptime import comptime

    comptime(_look)
    return _facts()


def _guard(context: Any) -> None:
    source, copy = (context.get_local(name).as_fake() for name in ("source", "copy"))
    versions, memory = (source._version, copy._version), _memory(source)
    made = context.get_local("copy").as_proxy().node
    error = context.get_local("error").as_python_constant()

    def check(_graph: Any) -> None:
        if (source._version, copy._version) == versions:
            return
        nodes = list(made.graph.nodes)
        for node in nodes[nodes.index(made) + 1 :]:
            if any(_memory(n.meta.get("example_value")) == memory for n in node.all_input_nodes):
                raise error(None)

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.add_graph_finalizer(check)


def refuse_if_they_part(source: Tensor, copy: Tensor, error: Callable[[None], Exception]) -> None:
    """Fail the compilation if the graph goes on to change either in place, and uses `source`."""
    from torch._dynamo.comptime import comptime

    comptime(_guard)


def _deepen(context: Any) -> None:
    depth, limit = sum(1 for _ in traceback.walk_stack(None)), sys.getrecursionlimit()
    if limit < depth + _HEADROOM:
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        tracer.output.add_cleanup_hook(functools.partial(sys.setrecursionlimit, limit))
        sys.setrecursionlimit(depth + _HEADROOM)


def make_room() -> None:
    """Raise Python's recursion limit until Dynamo is done: it takes ten frames to trace one."""
    from torch._dynamo.comptime import comptime

    comptime(_deepen)


def _call_now(context: Any) -> None:
    def real(name: str) -> Any:
        traced = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        return (
            traced.as_python_constant()
            if traced.is_python_constant()
            else vars(traced.realize()).get("value")
        )

    if (argument := real("argument")) is not None:
        context.get_local("function").as_python_constant()(argument)


def also_while_tracing(function: Callable[[Any], None], argument: Any) -> None:
    """On an old Dynamo, which drops side effects inside a checkpoint, call `function` at once.

    Nothing happens if `argument` is known only when the graph runs.
    """
    if OLD_DYNAMO:
        from torch._dynamo.comptime import comptime

        comptime(_call_now)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail when the graph runs unless `condition` holds, without waiting for the device."""
    torch._assert_async(condition, message)


@functools.cache
def _define_snapshot() -> None:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.clone()

    torch.library.custom_op("gradwire::snapshot", copy, mutates_args=()).register_fake(copy)


@constant
def _define_ops() -> None:
    _define_snapshot()


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor's values. A compiler would drop a `clone`, and read the tensor later."""
    if not torch.compiler.is_dynamo_compiling():
        return tensor.detach().clone()
    _define_ops()
    copied: Tensor = torch.ops.gradwire.snapshot(tensor.detach())
    return copied


def keep_in_forward(holder: Any, values: list[Any]) -> None:
    """Make values outputs of the graph. What only backward needs is otherwise computed there."""
    if torch.compiler.is_dynamo_compiling():
        with_side_effects(_keep)(holder, values)


def _keep(holder: Any, values: list[Any]) -> None:
    holder.kept_in_forward = values


def leave_to_eager(reason: str) -> None:
    """Break the graph that Dynamo is tracing."""
    torch._dynamo.graph_break(msg=reason)
