"""Parameters that `fully_shard` or tensor parallelism has split across ranks."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether the tensor is a `DTensor`."""
    # Importing the class is slow, and it has no instances until someone else has.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def gathered(tensor: Tensor) -> Tensor:
    """Return the whole of a tensor. For a sharded one, every rank must call this."""
    sharded: Any = tensor
    return sharded.full_tensor() if is_sharded(tensor) else tensor
