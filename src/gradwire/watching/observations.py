"""Statistics of tensors in the order of their computation, to find where a NaN first arose."""

from collections import deque
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.watching import measure

_FORWARD_LIMIT = 20_000  # forwards that never get a backward must not fill the memory


class LayerSide(IntEnum):
    """Which of a layer's tensors was observed. The three gradients also index a step's table."""

    GRAD_OUTPUT = 0
    GRAD_INPUT = 1
    PARAM_GRAD = 2
    INPUT = 3
    OUTPUT = 4
    LOSS = 5


Time = tuple[int, int]
"""A sort key. The second number orders the tensors of one compiled graph, which has one node."""


class Observation(NamedTuple):
    """One tensor of some layers. `value` is a gradient's row, or a forward tensor's sum."""

    time: Time
    layers: Collection[int]
    side: LayerSide
    value: Any


def in_order(observations: Collection[Observation]) -> list[Observation]:
    """Sort observations by time."""
    return sorted(observations, key=lambda observation: observation.time)


def first_flagged(seen: Sequence[Observation], flags: Tensor) -> Tensor:
    """Return the `(layer, side)` of the first observation whose flag is set."""
    # Of the layers that hold one parameter, the last is the innermost.
    places = [[max(s.layers) for s in seen], [int(s.side) for s in seen]]
    first = flags.to(torch.uint8).argmax(0, keepdim=True)
    return measure.to_device(places, flags.device).index_select(1, first)[:, 0]


class ForwardObservations:
    """When each layer started, and its inputs' and outputs' sums, since the last watched step."""

    def __init__(self) -> None:
        self.starts: dict[int, Time] = {}
        self.sums: deque[Observation] = deque(maxlen=_FORWARD_LIMIT)
        self.saturation: dict[int, Tensor] = {}
        """By tanh or sigmoid layer, the share of its last output that lay in a flat part."""
        self.had_backward = False

    def origin(self, backward: Tensor, layers: int) -> Tensor:
        """Return the `(layer, side)` to blame for a non-finite gradient first seen at `backward`.

        That is a place in the forward if a NaN arose there and the backward only inherited it.
        The choice is made on the device, so as not to wait for it.
        """
        if not (seen := in_order(self.sums)):
            return backward
        sums = measure.stacked([observation.value for observation in seen], backward.device)
        # Attention masks hold infinities on purpose. Only a NaN counts, or a last output of +inf.
        fatal = sums.isnan()
        fatal[-1:] |= sums[-1:].isposinf()
        # A layer that got a finite gradient and computed finite values made the fault itself.
        latest = [len(seen)] * layers
        for at, observation in enumerate(seen):
            latest[max(observation.layers)] = at
        clean = torch.nn.functional.pad(sums.isfinite(), (0, 1))
        own = clean[measure.to_device(latest, sums.device)[backward[:1]]]
        spread = fatal.any() & ~(own & (backward[1] != LayerSide.GRAD_OUTPUT))
        return torch.where(spread, _start_of_fault(seen, sums, fatal), backward)

    def unfinished(self) -> tuple[int, LayerSide] | None:
        """If the last forward ended in NaN and has had no backward, return where that began."""
        seen = [] if self.had_backward else in_order(self.sums.copy())
        if not seen or seen[-1].value.is_meta or not seen[-1].value.isnan():
            return None
        sums = torch.tensor([float(observation.value) for observation in seen], dtype=torch.float64)
        layer, side = _start_of_fault(seen, sums, sums.isnan()).tolist()
        return layer, LayerSide(side)


def _start_of_fault(seen: Sequence[Observation], sums: Tensor, fatal: Tensor) -> Tensor:
    """Return the `(layer, side)` just after the last finite sum before the first `fatal` one."""
    positions = torch.arange(len(seen), device=sums.device)
    healthy = sums.isfinite() & (fatal.cumsum(0) == 0)
    return first_flagged(seen, positions >= ((positions + 1) * healthy).amax())
