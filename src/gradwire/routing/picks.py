"""Select and scale the rows that teach a region. Excluded rows never enter the arithmetic."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.routing.follow.tracks import Shape, on_host

_MOST_RUNS = 3  # beyond this, one copy of the rows is cheaper than a product for each run


def scaled(grad: Tensor, factor: Tensor) -> Tensor:
    """Multiply by weights that are rounded no further than float32."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    return (grad * factor.to(grad.device, wide, non_blocking=True)).to(grad.dtype)


def selected(tensor: Tensor, keep: Tensor) -> Tensor:
    """Put zeros where `keep` is false, also over NaN."""
    if on_host(keep) and keep.all():
        return tensor
    return torch.where(keep.to(tensor.device, non_blocking=True), tensor, tensor.new_zeros(()))


def weighed(grad: Tensor, weights: Tensor) -> Tensor:
    """Apply weights that broadcast to `grad`."""
    if weights.dtype == torch.bool:
        return selected(grad, weights)
    return selected(scaled(grad, weights), weights != 0)


class Pick(NamedTuple):
    """Some of the rows: a `(start, length)` run, indices, or `None` for all; and their weights."""

    rows: tuple[int, int] | Tensor | None
    factor: Tensor | None

    def take(self, tensor: Tensor) -> Tensor:
        """Return these rows of a tensor whose first axis lists them all."""
        if self.rows is None:
            return tensor
        if isinstance(self.rows, Tensor):
            return tensor.index_select(0, self.rows)
        return tensor.narrow(0, *self.rows)


def picks(weights: Tensor, rows: Shape, device: torch.device) -> list[Pick]:
    """Cover the rows with a non-zero weight. `weights` is on the host and broadcasts to `rows`."""
    total = math.prod(rows)
    # One entry for each stretch of rows that cannot differ, as one example's tokens.
    shape = weights.shape
    varying = max((d + 1 for d, length in enumerate(shape) if length != 1), default=0)
    if shape[:varying] != rows[:varying]:
        weights = weights.reshape(shape[:varying]).expand(rows[:varying])
    weights = weights.reshape(-1)
    if total == 0:
        return []
    each, values = total // len(weights), weights.tolist()
    runs: list[list[int]] = []
    end = 0
    for taken, run in itertools.groupby(values, bool):
        start, end = end, end + len(list(run))
        if taken:
            runs.append([start, end])
    factor = None
    if weights.dtype != torch.bool and not set(values) <= {0, 1}:
        factor = weights.repeat_interleave(each)
    if len(runs) > _MOST_RUNS:
        index = (weights if each == 1 else weights.repeat_interleave(each)).nonzero().view(-1)
        found = [Pick(index, None)]
    else:
        spans = [(start * each, (end - start) * each) for start, end in runs]
        found = [Pick(None if span == (0, total) else span, None) for span in spans]
    if factor is not None:
        found = [Pick(pick.rows, pick.take(factor)) for pick in found]
    if device.type == "cpu":
        return found
    return [Pick(*(_sent(part, device) for part in pick)) for pick in found]  # type: ignore[arg-type]


def _sent(part: object, device: torch.device) -> object:
    if not isinstance(part, Tensor):
        return part
    narrow = part.dtype == torch.float64 and device.type == "mps"  # which has no float64
    return (part.float() if narrow else part).to(device, non_blocking=True)
