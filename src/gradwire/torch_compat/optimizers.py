"""The wrapper that runs hooks around `Optimizer.step` (`torch/optim/optimizer.py`)."""

import sys
from types import FrameType

from torch.optim import Optimizer

_STEP_FILE = Optimizer.profile_hook_step.__code__.co_filename


def is_step_frame(frame: FrameType) -> bool:
    """Whether the frame is a call of that wrapper."""
    return frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _STEP_FILE


def stepping_optimizers() -> list[Optimizer]:
    """List the optimizers whose `step` this thread is inside, innermost first, once per call.

    Step hooks alone cannot tell: the post hook does not run when the step raises.
    """
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_step_frame(frame):
            found.append(frame.f_locals["args"][0])
        frame = frame.f_back
    return found


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the optimizer has step hooks of its own, which run between the global ones."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
