"""Private facts about Hugging Face's `accelerate`."""

from collections.abc import Callable
from typing import Any

from torch import nn


def forward_before_autocast(module: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that `Accelerator.prepare` has wrapped for mixed precision, if it has.

    `unwrap_model(keep_fp32_wrapper=False)` follows `module.forward.__wrapped__` to its end, and
    binds that to the module. See `extract_model_from_parallel` in `accelerate/utils/other.py`.
    """
    return vars(module).get("_original_forward")
