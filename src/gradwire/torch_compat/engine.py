"""What kind of backward the autograd engine is running."""

from collections.abc import Callable

import torch

is_full_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""False in `autograd.grad` and `backward(inputs=...)`. See `torch/utils/checkpoint.py`."""
