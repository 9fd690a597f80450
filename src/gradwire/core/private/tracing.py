"""Learn from Dynamo what it knows of a tensor, and keep it out of eager code."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire.core.private.compiler import constant

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
_seen = threading.local()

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


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail when the graph runs unless `condition` holds, without waiting for the device."""
    torch._assert_async(condition, message)


def leave_to_eager(reason: str) -> None:
    """Break the graph that Dynamo is tracing."""
    torch._dynamo.graph_break(msg=reason)
