"""Tensors in the order in which they were seen, and which of them first went non-finite."""

from collections import deque
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.watching import measure

_FORWARD_LIMIT = 20_000  # forwards that never get a backward must not fill the memory


class Side(IntEnum):
    """Where a tensor was seen. The first three index a step's table."""

    GRAD_OUTPUT = 0
    GRAD_INPUT = 1
    PARAM_GRAD = 2
    INPUT = 3
    OUTPUT = 4


Time = tuple[int, int]
"""Sorts what was seen. The second number orders what one compiled graph may report in any order."""


class Sighting(NamedTuple):
    """One tensor, reduced: to its moments if it is a gradient, else to its sum."""

    time: Time
    layers: Collection[int]
    side: Side
    value: Any


def in_order(sightings: Collection[Sighting]) -> list[Sighting]:
    """Sort sightings by time."""
    return sorted(sightings, key=lambda sighting: sighting.time)


def first_place(seen: Sequence[Sighting], flags: Tensor) -> Tensor:
    """Return the `(layer, side)` of the first sighting whose flag is set."""
    # Of the layers that hold one parameter, the last is the innermost.
    places = measure.sent([(max(s.layers), int(s.side)) for s in seen], flags.device)
    return places.index_select(0, flags.to(torch.uint8).argmax(0, keepdim=True))[0]


class Forwards:
    """What the forwards since the last watched step have shown."""

    def __init__(self) -> None:
        self.starts: dict[int, Time] = {}
        self.sums: deque[Sighting] = deque(maxlen=_FORWARD_LIMIT)
        self.spent = False

    def origin(self, backward: Tensor, layers: int) -> Tensor:
        """Return where the forward went wrong, if the fault at `backward` only spreads that."""
        if not (seen := in_order(self.sums)):
            return backward
        sums = measure.stacked([sighting.value for sighting in seen], backward.device)
        # Masks hold infinities on purpose, so one counts only if it leads to a NaN or to the end.
        fatal = sums.isnan()
        fatal[-1:] |= sums[-1:].isposinf()
        # A layer that got a finite gradient and computed finite values made the fault itself.
        latest = [len(seen)] * layers
        for at, sighting in enumerate(seen):
            latest[max(sighting.layers)] = at
        clean = torch.nn.functional.pad(sums.isfinite(), (0, 1))
        own = clean[measure.sent(latest, sums.device)[backward[:1]]]
        spread = fatal.any() & ~(own & (backward[1] != Side.GRAD_OUTPUT))
        return torch.where(spread, _start(seen, sums, fatal), backward)

    def unfinished(self) -> tuple[int, Side] | None:
        """Return where a forward that ended in NaN, and has had no backward, went wrong."""
        seen = [] if self.spent else in_order(self.sums.copy())
        if not seen or not seen[-1].value.isnan():
            return None
        sums = torch.tensor([float(sighting.value) for sighting in seen], dtype=torch.float64)
        layer, side = _start(seen, sums, sums.isnan()).tolist()
        return layer, Side(side)


def _start(seen: Sequence[Sighting], sums: Tensor, fatal: Tensor) -> Tensor:
    """Return the place where the run of non-finite sums up to the first fatal one begins."""
    positions = torch.arange(len(seen), device=sums.device)
    healthy = sums.isfinite() & (fatal.cumsum(0) == 0)
    return first_place(seen, positions >= ((positions + 1) * healthy).amax())
