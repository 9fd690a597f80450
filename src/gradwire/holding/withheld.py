"""The gradient that a parameter had when a hold began, to give back if the hold ends first.

A hold zeroes its entries' `.grad` at once. A short one, between a backward and its step, must not
cost that step its gradient.
"""

import weakref

from torch import Tensor

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.torch_compat.tensors import version_or_zero


def _without(grad: Tensor, cover: EntryMask) -> Tensor:
    if grad.is_sparse:
        return entries.zeroed(grad.detach(), cover)
    copy = grad.detach().clone()
    entries.zero_(copy, cover)  # which, unlike `zeroed`, takes a shard
    return copy


class Withheld:
    """Valid for as long as nothing but backward passes and holds has changed `.grad`."""

    def __init__(self) -> None:
        self.parts: dict[object, Tensor] = {}
        self._grad: weakref.ref[Tensor] | None = None
        self._version = 0

    def check(self, grad: Tensor | None, arriving: bool = False) -> None:
        """Forget all if the gradient was cleared or edited. `arriving`: one will be added."""
        if self.parts:
            same = self._grad is not None and grad is not None and self._grad() is grad
            if not same or grad is None or version_or_zero(grad) != self._version:
                self.parts.clear()
            self._version += arriving

    def accept(self, grad: Tensor | None) -> None:
        """Note the gradient as a hold has left it."""
        if self.parts and grad is not None:
            self._grad, self._version = weakref.ref(grad), version_or_zero(grad)

    def take(self, key: object, grad: Tensor | None, cover: EntryMask) -> None:
        """Set aside the entries that are about to be zeroed."""
        self.check(grad)
        if grad is not None and grad.shape == cover.shape:
            self.parts[key] = _without(grad, ~cover)
            self.accept(grad)

    def give(self, key: object, tensor: Tensor, still_held: list[tuple[object, EntryMask]]) -> None:
        """Add a part back to the gradient. Entries that other holds name pass to those."""
        self.check(tensor.grad)
        if (part := self.parts.pop(key, None)) is None or tensor.grad is None:
            return
        for other, cover in still_held:
            theirs, part = _without(part, ~cover), _without(part, cover)
            self.parts[other] = theirs + self.parts[other] if other in self.parts else theirs
        tensor.grad.add_(part)
        self.accept(tensor.grad)
