"""What a watcher remembers of the optimizer steps. Like `History`, it refers to no module."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.watching.figures import ABSENT, RECENT

TOO_LARGE = 2.0
"""An update is too large if its norm is this many times that of the layer's parameters."""
USUAL_WEIGHT = 0.02
"""For that test, smaller weights count as this large: those that start near 0 must grow fast."""
GROWTH = 1.5
"""The total gradient norm must then grow by this factor. A large step that helps is no fault."""


class LearningRate(NamedTuple):
    """A parameter group's `lr`, and the `initial_lr` that a scheduler has stored there."""

    now: float | Tensor | None
    initial: float | Tensor | None


class Update(NamedTuple):
    """The optimizer steps that followed one watched backward, by layer."""

    step: int
    ratios: Tensor
    rates: dict[int, LearningRate]


class Carryover(NamedTuple):
    """Whether each parameter's gradient was kept from one step of its optimizer to the next."""

    names: list[str]
    kept: Tensor | None
    """`None` if none was."""


@dataclass
class Unstepped:
    """A parameter that has got gradients since an optimizer last stepped it."""

    steps: int = 0
    """The number of watched steps that gave it one."""
    first: tuple[Tensor, int] | None = None
    """A checksum of its values, and how many steps any optimizer had taken by then."""
    latest: tuple[Tensor, int] | None = None
    in_optimizer: bool = False


class OptimizerRecord:
    """Has a fixed size, and stays on the device until a report."""

    def __init__(self) -> None:
        self.steps = 0
        """The number of steps of optimizers that hold a parameter of the model."""
        self.measured = 0
        self.updates: deque[Update] = deque(maxlen=RECENT)
        self.largest_ratios: Tensor | None = None
        self.too_large: Tensor | None = None
        """By layer, the ratio, step and total norm of its first too large update, or zeros."""
        self.carryovers: deque[Carryover] = deque(maxlen=RECENT)
        self.unstepped: dict[str, Unstepped] = {}
        self.discards: Tensor | int = 0
        """How often the gradients have been cleared since the last optimizer step."""
        self._suspect: tuple[Tensor, Tensor] | None = None  # as `too_large`, and the total norm

    def add_update(self, update: Update, sums: Tensor, total_norm: Tensor) -> None:
        """Add an update, or replace the last one if that followed the same backward.

        `sums` holds each layer's squared change, squared size and number of entries.
        """
        if self.updates and self.updates[-1].step == update.step:
            self.updates.pop()
        self.updates.append(update)
        self.measured += 1
        ratios, largest = update.ratios, self.largest_ratios
        self.largest_ratios = ratios if largest is None else ratios.fmax(largest.to(ratios))
        change, size, count = sums.unbind(1)
        large = (change > TOO_LARGE**2 * size.maximum(USUAL_WEIGHT**2 * count)) & (ratios != ABSENT)
        step, norm = torch.full_like(ratios, update.step), total_norm.to(ratios).expand_as(ratios)
        found = torch.stack([ratios, step, norm], 1)
        self._suspect = torch.where(large[:, None], found, 0.0), total_norm

    def note_total_norm(self, total_norm: Tensor) -> None:
        """Judge the last update by the gradient that follows it."""
        if self._suspect is not None:
            (found, before), self._suspect = self._suspect, None
            helped = total_norm.to(before) <= GROWTH * before
            found = torch.where(helped | ~before.isfinite(), 0.0, found)
            known = found if self.too_large is None else self.too_large.to(found)
            self.too_large = torch.where(known[:, :1] > 0, known, found)
