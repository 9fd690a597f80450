"""Talk to Dynamo without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame

set_frame_compiler: Callable[[Any], Any] = _frames.set_eval_frame
"""Set what compiles this thread's new frames (`None`: nothing), and return what did before."""


def inline_only(function: F) -> F:
    """Let Dynamo trace `function` as part of a caller, but never start a graph at it."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def at_trace_time(function: F) -> F:
    """Have Dynamo run `function` while it traces, and keep its result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """While tracing, call a function that changes Python state, also inside a checkpoint."""
    utils: Any = torch._dynamo.utils
    return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
