"""Private facts about `torch.optim.Optimizer.step`."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

import torch
from torch.optim import Optimizer

P = ParamSpec("P")
R = TypeVar("R")

_STEP_FILE = Optimizer.profile_hook_step.__code__.co_filename


def stepping() -> list[Optimizer]:
    """List the optimizers whose `step` this thread is inside, innermost first, once per call.

    Step hooks alone cannot tell: the later one does not run when the step raises.
    """
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _STEP_FILE:
            found.append(frame.f_locals["args"][0])
        frame = frame.f_back
    return found


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the optimizer has step hooks of its own, which run between the global ones."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Like `torch.compiler.disable`, but without being the one to import Dynamo."""
    disabled: Callable[P, R] = vars(torch)["_disable_dynamo"](function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
