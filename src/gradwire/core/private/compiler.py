"""Private parts of Dynamo. Nothing here imports it: that takes longer than all of gradwire."""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

CHECKPOINT_OP = "tag_activation_checkpoint"
_GRAPH_CALL = "do not trace Dynamo-compiled graph"


def constant(function: F) -> F:
    """Have Dynamo call `function` while it traces, and treat the result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_a_frame(function: F) -> F:
    """Let Dynamo trace into `function`, but never start a compilation at it or below it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def with_side_effects(body: Callable[..., Any]) -> Callable[..., Any]:
    """Let the body of a checkpoint that Dynamo is tracing change Python state."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return functools.partial(allow, body)


def in_compiled_graph(boundary: CodeType) -> bool:
    """Whether the caller runs inside a compiled graph, looking no further up than `boundary`."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not boundary:
        is_wrapper = frame.f_code.co_name == "_fn"
        if is_wrapper and getattr(frame.f_locals.get("self"), "msg", None) == _GRAPH_CALL:
            return True
        frame = frame.f_back
    return False
