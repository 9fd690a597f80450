"""The saved-tensor hooks that are in force."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def checkpoint_hooks() -> Hooks | None:
    """Return `(pack, unpack)` if a non-reentrant checkpoint is running, or being recomputed."""
    autograd: Any = torch._C._autograd
    hooks: Hooks | None = autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks and hooks[0].__module__ == "torch.utils.checkpoint" else None
