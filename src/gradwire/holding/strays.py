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


class Witness:
    """Watches one parameter that gets gradients while only other tensors are being stepped.

    That is also how it looks when an unrelated model trains, so only movement counts as evidence.
    """

    def __init__(self) -> None:
        self.trained = False
        self._suspects: WeakSet[Optimizer] = WeakSet()
        self._cleared: WeakSet[Optimizer] = WeakSet()
        self._checksum: Tensor | None = None
        self._steps = 0

    def stepped(self) -> None:
        """Note that an optimizer holds the parameter itself, which clears the others."""
        if self._checksum is not None:
            self._cleared |= self._suspects
        self.forget()

    def passed_over(self, optimizer: Optimizer, tensor: Tensor, cover: EntryMask) -> bool:
        """Note a step without the parameter. Return whether the entries have moved."""
        if not self.trained or optimizer in self._cleared:
            return False
        self._suspects.add(optimizer)
        if self._checksum is None:
            self._checksum, self._steps = _checksum(tensor, cover), 0
            return False
        self._steps += 1
        # Looking waits for the device, so look at steps 1, 2, 4, 8...
        return self._steps.bit_count() == 1 and self.moved(tensor, cover)

    def moved(self, tensor: Tensor, cover: EntryMask) -> bool:
        """Whether the entries have changed since the parameter was first passed over."""
        if self._checksum is None or tensor.shape != cover.shape or tensor.is_meta:
            return False
        return int(_checksum(tensor, cover)) != int(self._checksum)

    def forget(self) -> None:
        """Start again, after the entries were changed on purpose."""
        self._checksum = None


def _checksum(tensor: Tensor, cover: EntryMask) -> Tensor:
    held = tensor.detach().clone()
    entries.zero_(held, ~cover)
    return local(held).reshape(-1).view(torch.int16 if held.itemsize > 1 else torch.int8).sum()


def warn_of(names: Sequence[str]) -> None:
    """Say that these parameters' held entries have moved, if there are any."""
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
