"""Notice an optimizer that trains copies of held parameters, which no hold can reach."""

import warnings
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.core.errors import GradwireWarning
from gradwire.core.shards import local


class CopyDetector:
    """Watches one parameter for signs that an optimizer steps a copy and writes it back.

    Such a parameter gets gradients, but is in no optimizer that steps. It looks the same when an
    unrelated model trains, so only a change in the held entries' checksum counts as evidence.
    """

    def __init__(self) -> None:
        self.got_gradient = False
        self._suspects: WeakSet[Optimizer] = WeakSet()
        self._unrelated: WeakSet[Optimizer] = WeakSet()
        self._checksum: Tensor | None = None
        self._steps = 0

    def stepped(self) -> None:
        """Note a step of the parameter itself. Optimizers that lacked it are then unrelated."""
        if self._checksum is not None:
            self._unrelated |= self._suspects
        self.reset()

    def stepped_without(self, optimizer: Optimizer, tensor: Tensor, mask: EntryMask) -> bool:
        """Note a step without the parameter. Return whether the entries have moved."""
        if not self.got_gradient or optimizer in self._unrelated:
            return False
        self._suspects.add(optimizer)
        if self._checksum is None:
            self._checksum, self._steps = _checksum(tensor, mask), 0
            return False
        self._steps += 1
        # Comparing waits for the device, so do it at steps 1, 2, 4, 8...
        return self._steps.bit_count() == 1 and self.has_moved(tensor, mask)

    def has_moved(self, tensor: Tensor, mask: EntryMask) -> bool:
        """Whether the entries have changed since the first step without the parameter."""
        if self._checksum is None or tensor.shape != mask.shape or tensor.is_meta:
            return False
        return int(_checksum(tensor, mask)) != int(self._checksum)

    def reset(self) -> None:
        """Start again, after the entries were changed on purpose."""
        self._checksum = None


def _checksum(tensor: Tensor, mask: EntryMask) -> Tensor:
    if mask.whole or mask.dim is not None:
        held = entries.copy(tensor, mask)
    else:  # `entries.pack` would wait for the device
        entries.zero_(held := tensor.detach().clone(), ~mask)
    return local(held).reshape(-1).view(torch.int16 if held.itemsize > 1 else torch.int8).sum()


def warn_of_moved(names: Sequence[str]) -> None:
    """Warn that these parameters' held entries have moved, if there are any."""
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(
            f"The hold on {names[0]!r}{more} is not being kept: held entries moved while the "
            "optimizer was stepping other tensors. If it steps copies of the parameters (master "
            "weights, a flat buffer), no hold can reach them. Give it the model's own parameters, "
            "with autocast or FSDP2 for mixed precision.",
            GradwireWarning,
            stacklevel=2,
        )
