"""What a watcher remembers. It has a fixed size, and stays on the device until a report."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradwire.core.cover import Cover
from gradwire.watching import measure
from gradwire.watching.figures import ABSENT
from gradwire.watching.layers import Layer, Member
from gradwire.watching.measure import COUNT, NON_FINITE, PEAK, SQUARES
from gradwire.watching.sightings import Forwards, Side
from gradwire.watching.step import Step

RECENT = 16
"""How many of the latest watched steps are kept whole, and count as "now" for findings."""
HISTORY = 128
"""How many steps, spread evenly over the run, are kept besides."""


class Entry(NamedTuple):
    """One watched step: its index, and each layer's `SERIES`."""

    step: int
    series: Tensor


@dataclass
class Intent:
    """Where the user has changed gradients on purpose, at any watched step."""

    ruled: set[int] = field(default_factory=set)
    """The layers at or beside a rule."""
    zeroed: dict[tuple[str, str | int], Cover] = field(default_factory=dict)
    """The entries that were pruned, ablated or silenced, by parameter and cause."""
    routed: set[str] = field(default_factory=set)
    """The parameters that a router decided on."""
    frozen: set[str] = field(default_factory=set)
    """The parameters that were held whole."""


class Ledger:
    """The record of a run. It refers to no module, so it does not keep a model alive."""

    def __init__(self, model: str, layers: list[Layer], every: int) -> None:
        self.model, self.layers, self.every = model, layers, every
        self.lock = threading.RLock()
        self.steps = self.watched = self.checked = self.updates = 0
        self.order = list(range(len(layers)))
        self.called: set[int] = set()
        self.forwards = Forwards()
        self.readers: dict[int, int | None] = {}
        """For each layer, a next one with parameters that reads it. `None`: only the loss does."""
        self.recomputed: set[int] = set()
        """The layers inside a reentrant checkpoint, whose readers may be in another graph."""
        self.owners: set[int] = set()
        self.trainable: set[int] = set()
        self.missing: dict[str, int] = {}
        """For each trainable parameter, the watched steps since it last got a gradient."""
        self.replaced: list[str] = []
        """The parameters of watched modules that have since left the model."""
        self.intent = Intent()
        self.unscaled_half = False
        self.table: Tensor | None = None
        self.recent: deque[Entry] = deque(maxlen=RECENT)
        self.history: list[Entry] = []
        self.quiet: dict[int, Tensor | None] = {}
        """For each unit of a layer, the watched steps since its last gradient. `None`: all 0."""
        self.rows: dict[int, deque[int]] = {}
        self.waking = torch.zeros(len(layers), device="cpu")
        """Nonzero for the layers that had an all-zero weight with a gradient in the first step."""
        self.fault = torch.full((3 + len(layers),), -1, device="cpu")
        """The first non-finite step, layer and side, then each layer's non-finite count."""
        self.tally = torch.zeros(2, dtype=torch.int64, device="cpu")
        """The steps that were non-finite, and the steps whose overflow a scaler handled."""
        self._stride = 1

    def record(self, step: Step) -> None:
        """Add a watched step, without the factor that a `GradScaler` put on its loss."""
        forwards, scale = self.forwards, step.scale
        table, origin = step.fold(len(self.layers), forwards)
        handled = torch.zeros((), dtype=torch.bool, device=table.device)
        if scale is not None:
            scale = scale.to(table)
            table[..., SQUARES] /= scale.square()
            table[..., PEAK] /= scale
            # A smaller scale mends neither a bad forward nor an overflow of the true gradient.
            handled = (origin[1] <= Side.PARAM_GRAD) & (scale > 1)
        self.unscaled_half = step.half and scale is None
        self.table = table
        self._note_fault(table, origin, handled)
        self._note_series(table)
        self._note_units(step)
        self._note_order(sorted(forwards.starts, key=forwards.starts.__getitem__))
        if step.waking:
            pairs = [(layer, flag) for layers, flag in step.waking for layer in layers]
            flags = measure.stacked([flag for _, flag in pairs], table.device)
            cells = measure.sent([layer for layer, _ in pairs], table.device)
            self.waking = flags.new_zeros(len(self.layers)).index_add_(0, cells, flags)
        self.watched += 1
        forwards.spent = True

    def note_parameters(
        self, model: nn.Module, members: list[Member], arrived: set[str] | None
    ) -> None:
        """Note which layers should learn, and count a step for each parameter that was missed."""
        found = [(m.layer.index, name, p) for m in members for name, p in m.parameters()]
        free = [(i, n, p) for i, n, p in found if p.requires_grad and n not in self.intent.frozen]
        self.owners = {index for index, _, _ in found}
        self.trainable = {index for index, _, _ in free}
        if arrived is None:
            return
        missed = {name: parameter for _, name, parameter in free if name not in arrived}
        present = {id(parameter) for parameter in model.parameters()} if missed else set()
        self.replaced = [name for name, parameter in missed.items() if id(parameter) not in present]
        self.missing = {
            name: self.missing.get(name, 0) + 1 if name in missed else 0
            for _, name, _ in free
            if name not in self.replaced
        }
        self.checked += 1

    def _note_fault(self, table: Tensor, origin: Tensor, handled: Tensor) -> None:
        counts = table[..., NON_FINITE].sum(1).long()
        bad = counts.any()
        now = torch.cat([origin.new_full((1,), self.steps), origin, counts])
        first = self.fault.to(now.device, non_blocking=True)
        self.fault = torch.where(bad & ~handled & (first[0] < 0), now, first)
        kinds = torch.stack([bad & ~handled, bad & handled])
        self.tally = self.tally.to(now.device, non_blocking=True) + kinds

    def _note_series(self, table: Tensor) -> None:
        norms = torch.where(table[..., COUNT] > 0, table[..., SQUARES].sqrt(), ABSENT)
        entry = Entry(self.steps, torch.nn.functional.pad(norms, (0, 1), value=ABSENT))
        self.recent.append(entry)
        if self.watched % self._stride == 0:
            self.history.append(entry)
            if len(self.history) > HISTORY:
                self.history, self._stride = self.history[::2], 2 * self._stride

    def _note_units(self, step: Step) -> None:
        for index, peaks in step.units.items():
            before, rows = self.quiet.get(index), self.rows.setdefault(index, deque(maxlen=RECENT))
            if peaks is None:
                self.quiet[index] = None
            elif before is None or before.shape != peaks.shape:
                self.quiet[index] = (peaks == 0).long()
            else:
                before = before.to(peaks.device)
                # A NaN neither revives a dead unit nor kills another.
                still = (peaks == 0) | (peaks.isnan() & (before >= len(rows)))
                self.quiet[index] = (before + 1) * still
            rows.append(step.rows[index])

    def _note_order(self, ran: list[int]) -> None:
        """Put the layers that ran in that order. Any other stays behind its predecessor."""
        self.called.update(ran)
        followers: dict[int, list[int]] = {leader: [] for leader in (-1, *ran)}
        leader = -1
        for index in self.order:
            if index in followers:
                leader = index
            followers[leader].append(index)
        self.order = [index for group in followers.values() for index in group]
