"""The terms of the uses that have no kernel: broadcasts, and ops that are run again."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.example_gradients.owners import Owners, sum_by_bin
from gradwire.example_gradients.terms import Products, UseTerm, transposed, wide
from gradwire.parameter_uses.reduction import BroadcastUse, Grads, RecomputedUse
from gradwire.parameter_uses.replay import with_stand_ins
from gradwire.tracking.owner_map import sent_to


class BroadcastTerm(UseTerm):
    """The gradient of a tensor of which each example got a copy."""

    def __init__(self, use: BroadcastUse, grad: Tensor, owners: Owners, reader: str) -> None:
        self._use, self._grad, self._owners, self.reader = use, grad, owners, reader

    def total(self) -> Tensor:
        return self._grad.sum_to_size(self._use.shape)

    def select(self, start: int, stop: int) -> Tensor:
        grad, shape = self._grad, self._use.shape
        bins = self._owners.bins(self._use.tag, grad.shape, self.reader)
        own = [1] * (grad.ndim - len(shape)) + list(shape)
        dims = [d for d, length in enumerate(bins.shape) if length != 1]
        if any(own[d] != 1 for d in dims):  # examples have different entries of the tensor
            bins = sent_to(bins, grad.device)
            parts = [grad.where(bins == n + 1, 0).sum_to_size(shape) for n in range(start, stop)]
            return torch.stack(parts)
        grad = grad.sum_to_size([grad.shape[d] if d in dims else n for d, n in enumerate(own)])
        by_row = grad.movedim(dims, list(range(len(dims)))).reshape(bins.numel(), *shape)
        return sum_by_bin(by_row, bins.flatten(), self._owners.count)[start:stop]

    def products(self, direction: Tensor) -> Products:
        yield self._use.tag, self._grad.shape, self._grad * direction.to(self._grad)


class Replays:
    """Runs an op's backward again for each owner, with the others' rows left out."""

    def __init__(
        self, use: RecomputedUse, saved: Sequence[Tensor], grads: Grads, owners: Owners, reader: str
    ) -> None:
        self.use, self.saved, self.reader, self._owners = use, saved, reader, owners
        pairs = zip(use.outputs, grads, strict=True)
        self.outputs = [(n, tag, grad) for (n, tag), grad in pairs if grad is not None]
        self.wanted = [position for position, _ in use.parameters]

    @functools.cached_property
    def totals(self) -> Sequence[Tensor]:
        grads = {n: grad for n, _, grad in self.outputs}
        return self.use.call.gradients(self.saved, self.wanted, grads)

    @functools.cached_property
    def stacks(self) -> list[Tensor]:
        owners, saved, reader = self._owners, self.saved, self.reader
        of_outputs = [owners.bins(tag, grad.shape, reader) for _, tag, grad in self.outputs]
        of_inputs = [owners.bins(tag, saved[at].shape, reader) for at, tag in self.use.inputs]
        stacks = [wide(total).new_empty(owners.count, *total.shape) for total in self.totals]
        for owner in range(owners.count):
            inputs = list(saved)
            for (at, _), bins in zip(self.use.inputs, of_inputs, strict=True):
                is_own = sent_to(bins, saved[at].device) == owner + 1
                inputs[at] = with_stand_ins(saved[at].detach().to_dense(), is_own)
            grads = {
                n: grad.where(sent_to(bins, grad.device) == owner + 1, 0)
                for (n, _, grad), bins in zip(self.outputs, of_outputs, strict=True)
            }
            # If it has no row here, nothing has stood in for the other owners' NaN.
            has_rows = functools.reduce(torch.logical_or, [g.ne(0).any() for g in grads.values()])
            parts = self.use.call.gradients(inputs, self.wanted, grads)
            for stack, part in zip(stacks, parts, strict=True):
                stack[owner] = wide(part).where(has_rows.to(part.device), 0)
        return stacks


class RecomputedTerm(UseTerm):
    """The gradient of the `index`-th tracked operand of an op that is run again."""

    def __init__(self, replays: Replays, index: int) -> None:
        self._replays, self._index, self.reader = replays, index, replays.reader

    def total(self) -> Tensor:
        return self._replays.totals[self._index]

    def select(self, start: int, stop: int) -> Tensor:
        return self._replays.stacks[self._index][start:stop]

    def products(self, direction: Tensor) -> Products:
        replays = self._replays
        for n, tag, grad in replays.outputs:

            def gradient(given: Tensor, n: int = n) -> Tensor:
                wanted = [replays.wanted[self._index]]
                found = replays.use.call.gradients(replays.saved, wanted, {n: given}, True)[0]
                return found.to_dense()

            if math.prod(grad.shape):
                yield tag, grad.shape, wide(grad) * transposed(gradient, grad, direction)
