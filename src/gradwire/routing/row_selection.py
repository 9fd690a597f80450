"""Select and scale the rows that teach a region.

An excluded row is left out or replaced by zeros. It is never multiplied by zero, which would let
its NaN through.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.tracking.owner_map import Shape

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
        return tensor if self.keep is None else torch.where(self.keep, tensor, 0)

    def apply(self, tensor: Tensor) -> Tensor:
        """Scale the entries, and put zeros in the excluded ones."""
        return self.select(tensor if self.factor is None else scaled(tensor, self.factor))


class RowGroup(NamedTuple):
    """Some rows and their weights. `rows` is `(start, length)`, indices, or `None` for all."""

    rows: tuple[int, int] | Tensor | None
    factor: Tensor | None

    def take(self, tensor: Tensor) -> Tensor:
        """Return these rows of a tensor whose first axis lists them all."""
        rows = self.rows
        if rows is None:
            return tensor
        return tensor.narrow(0, *rows) if type(rows) is tuple else tensor.index_select(0, rows)  # type: ignore[arg-type]


class RowSelection:
    """The rows with a non-zero weight. `weights` is on the host, and broadcasts to `shape`."""

    def __init__(self, weights: Tensor, shape: Shape, device: torch.device) -> None:
        self._device, self._total = device, math.prod(shape)
        # One weight for each stretch of rows that cannot differ, such as one example's tokens.
        varying = max((d + 1 for d, length in enumerate(weights.shape) if length != 1), default=0)
        if weights.shape[:varying] != shape[:varying]:
            weights = weights.reshape(weights.shape[:varying]).expand(shape[:varying])
        self._weights = weights = weights.reshape(-1)
        values = weights.tolist() if self._total else []
        self._stretch = stretch = self._total // max(len(values), 1)
        self._is_hard = weights.dtype == torch.bool or set(values) <= {0, 1}
        self._runs: list[tuple[int, int]] = []
        start = 0
        for is_taken, run in itertools.groupby(values, bool):
            length = len(list(run)) * stretch
            if is_taken:
                self._runs.append((start, length))
            start += length

    @functools.cached_property
    def as_one(self) -> list[RowGroup]:
        """The rows as one group, which is copied unless they are adjacent; or none."""
        if len(self._runs) <= 1:
            return self.as_views
        return [self._group(self._weights.repeat_interleave(self._stretch).nonzero().view(-1))]

    @functools.cached_property
    def as_views(self) -> list[RowGroup]:
        """The rows as a few groups of adjacent ones, which need no copy, if that is possible."""
        if len(self._runs) > _MOST_RUNS:
            return self.as_one
        return [self._group(None if run == (0, self._total) else run) for run in self._runs]

    def _group(self, rows: tuple[int, int] | Tensor | None) -> RowGroup:
        factor = None
        if not self._is_hard:
            every = self._weights.repeat_interleave(self._stretch)
            factor = _sent(RowGroup(rows, None).take(every), self._device)
        return RowGroup(_sent(rows, self._device) if isinstance(rows, Tensor) else rows, factor)


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64 and device.type == "mps":  # which has no float64
        tensor = tensor.float()
    return tensor.to(device, non_blocking=True)
