"""Select and scale the rows that teach a region.

An excluded row is left out or replaced by zeros. Multiplying it by zero would let its NaN
through, so a shortcut that does so must check that its result is finite.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

_LARGE = 2**16  # entries, above which a pass over them costs more than a few more ops
_MOST_RUNS = 3  # beyond this, one copy of the rows is cheaper than a product for each run


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """Multiply by weights that are rounded no further than float32."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor * factor.to(tensor.device, wide, non_blocking=True)).to(tensor.dtype)


class EntryWeights(NamedTuple):
    """Weights that broadcast to a tensor: which entries stay, and what multiplies them.

    Each is `None` if it would change nothing.
    """

    keep: Tensor | None
    factor: Tensor | None

    @staticmethod
    def of(weights: Tensor, device: torch.device) -> "EntryWeights":
        """Split bool or real weights, for tensors on a device."""
        is_bool = weights.dtype == torch.bool
        keep = weights if is_bool else weights != 0
        factor = None if is_bool else _sent(weights, device)
        return EntryWeights(None if keep.is_cpu and keep.all() else _sent(keep, device), factor)

    def select(self, tensor: Tensor) -> Tensor:
        """Put zeros in the excluded entries."""
        if self.keep is None:
            return tensor
        return torch.where(self.keep, tensor, _zero(tensor.dtype, tensor.device))

    def apply(self, tensor: Tensor) -> Tensor:
        """Scale the entries, and put zeros in the excluded ones."""
        return self.select(tensor if self.factor is None else scaled(tensor, self.factor))

    def sum_to_size(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return `apply(tensor).sum_to_size(shape)`."""
        weights = self.keep if self.factor is None else self.factor
        if weights is not None and tensor.is_cpu and tensor.numel() > _LARGE:
            dims = max((d + 1 for d, length in enumerate(weights.shape) if length != 1), default=0)
            own = (1,) * (tensor.ndim - len(shape)) + shape
            if dims and weights.shape[:dims] == tensor.shape[:dims] and set(own[:dims]) == {1}:
                # One product reads the tensor once. If it is finite, no excluded NaN got in.
                total = weights.flatten().to(tensor) @ tensor.reshape(weights.numel(), -1)
                if total.dtype == tensor.dtype and total.isfinite().all():
                    return total.view(tensor.shape[dims:]).sum_to_size(own[dims:]).view(shape)
        return self.apply(tensor).sum_to_size(shape)


class RowGroup(NamedTuple):
    """Some rows and their weights. `rows` is a slice, indices, or `None` for all."""

    rows: slice | Tensor | None
    factor: Tensor | None

    def take(self, tensor: Tensor) -> Tensor:
        """Return these rows of a tensor whose first axis lists them all."""
        rows = self.rows
        if rows is None:
            return tensor
        return tensor[rows] if type(rows) is slice else tensor.index_select(0, rows)


class RowSelection:
    """The rows with a non-zero weight. Each of `weights` is for `stretch` adjacent rows."""

    def __init__(self, weights: list[float], stretch: int, device: torch.device) -> None:
        self._weights, self._stretch, self._device = weights, stretch, device
        self._is_binary = set(weights) <= {0, 1}
        self._groups: dict[bool, list[RowGroup]] = {}
        self._runs: list[slice] = []
        self._count = 0
        for is_taken, run in itertools.groupby(weights, bool):
            length = len(list(run)) * stretch
            if is_taken and length:
                self._runs.append(slice(self._count, self._count + length))
            self._count += length

    def groups(self, in_one: bool) -> list[RowGroup]:
        """Return the rows as a few slices, which need no copy, or else as one group of indices.

        With `in_one`, the result has one group at most.
        """
        copies = len(self._runs) > (1 if in_one else _MOST_RUNS)
        if copies not in self._groups:
            if copies:
                indices = self._for_each_row(torch.bool).nonzero().view(-1)
                self._groups[copies] = [self._group(indices)]
            else:
                whole = slice(0, self._count)
                self._groups[copies] = [self._group(r if r != whole else None) for r in self._runs]
        return self._groups[copies]

    def _for_each_row(self, dtype: torch.dtype) -> Tensor:
        weights = torch.tensor(self._weights, dtype=dtype, device="cpu")
        return weights.repeat_interleave(self._stretch)

    def _group(self, rows: slice | Tensor | None) -> RowGroup:
        factor = None
        if not self._is_binary:
            every = self._for_each_row(torch.float64)
            factor = _sent(RowGroup(rows, None).take(every), self._device)
        return RowGroup(_sent(rows, self._device) if isinstance(rows, Tensor) else rows, factor)


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a zero for `where`, which would otherwise make one from a number in every call."""
    return torch.zeros((), dtype=dtype, device=device)


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64 and device.type == "mps":  # which has no float64
        tensor = tensor.float()
    return tensor.to(device, non_blocking=True)
