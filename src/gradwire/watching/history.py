"""What a watcher remembers. It has a fixed size, and stays on the device until a report."""

import threading
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradwire.watching import measure
from gradwire.watching.backward_observations import BackwardObservations
from gradwire.watching.expected_changes import ExpectedChanges
from gradwire.watching.figures import ABSENT
from gradwire.watching.layers import LayerInfo, WatchedModule
from gradwire.watching.measure import COUNT, NON_FINITE, PEAK, SQUARES
from gradwire.watching.observations import ForwardObservations, LayerSide

RECENT = 16
"""How many of the latest watched steps are kept. Findings about the present look at these."""
SAMPLED = 128
"""How many further steps are kept, spread evenly over the run."""


class StepSeries(NamedTuple):
    """One watched step: its index, and each layer's `SERIES`."""

    step: int
    series: Tensor


class History:
    """The record of a run. It refers to no module, so it does not keep a model alive.

    Layers are identified by their `LayerInfo.index`, and parameters by name.
    """

    def __init__(self, model: str, layers: list[LayerInfo], every: int) -> None:
        self.model, self.layers, self.every = model, layers, every
        self.lock = threading.RLock()
        self.expected = ExpectedChanges()
        self.forwards = ForwardObservations()

        self.steps = 0
        """The number of backward passes, watched or not."""
        self.watched_steps = 0
        self.parameter_steps = 0
        """The number of watched steps in which some parameter got a gradient."""
        self.updates = 0
        """The number of optimizer steps that were measured."""

        self.order = list(range(len(layers)))
        """The layers in the order in which they last ran."""
        self.called: set[int] = set()
        self.readers: dict[int, int | None] = {}
        """By layer, a later one with parameters that reads its output. `None` if none does."""
        self.recomputed: set[int] = set()
        """The layers inside a reentrant checkpoint, whose readers may be in another graph."""
        self.with_parameters: set[int] = set()
        self.trainable: set[int] = set()
        self.missing: dict[str, int] = {}
        """By trainable parameter, the watched steps since it last got a gradient."""
        self.replaced: list[str] = []
        """The parameters of watched modules that have since left the model."""

        self.table: Tensor | None = None
        """The last watched step's moments, by layer and side."""
        self.recent: deque[StepSeries] = deque(maxlen=RECENT)
        self.sampled: list[StepSeries] = []
        """Every `_stride`-th watched step. The stride doubles whenever this list is full."""
        self._stride = 1
        self.steps_without_gradient: dict[int, Tensor | None] = {}
        """By layer and unit, the watched steps since its last gradient. `None` if all are 0."""
        self.rows: dict[int, deque[int]] = {}
        """By layer, the number of examples or positions in each recent step."""
        self.zero_initialized = torch.zeros(len(layers), device="cpu")
        """Nonzero for the layers with a weight that started at zero and is going to learn."""
        self.fp16_without_scaler = False
        self.first_non_finite = torch.full((3 + len(layers),), -1, device="cpu")
        """The first non-finite step, the layer and side to blame, then each layer's count."""
        self.non_finite_steps = torch.zeros(2, dtype=torch.int64, device="cpu")
        """Two counts: of real faults, and of overflows that a `GradScaler` handled."""

    def record(self, step: BackwardObservations) -> None:
        """Add a watched step, without the factor that a `GradScaler` put on its loss."""
        forwards, scale = self.forwards, step.scale
        table, origin = step.tabulate(len(self.layers), forwards)
        handled = torch.zeros((), dtype=torch.bool, device=table.device)
        if scale is not None:
            scale = scale.to(table)
            table[..., SQUARES] /= scale.square()
            table[..., PEAK] /= scale
            # The scaler handles it by lowering the scale. That cannot help if the forward was
            # non-finite, or if the scale is already 1 or less.
            handled = (origin[1] <= LayerSide.PARAM_GRAD) & (scale > 1)
        self.fp16_without_scaler = step.has_fp16 and scale is None
        self.table = table
        self._note_non_finite(table, origin, handled)
        self._note_series(table)
        self._note_units(step)
        self._note_order(sorted(forwards.starts, key=forwards.starts.__getitem__))
        if step.zero_initialized:
            pairs = [(layer, flag) for layers, flag in step.zero_initialized for layer in layers]
            flags = measure.stacked([flag for _, flag in pairs], table.device)
            cells = measure.to_device([layer for layer, _ in pairs], table.device)
            self.zero_initialized = flags.new_zeros(len(self.layers)).index_add_(0, cells, flags)
        self.watched_steps += 1
        forwards.had_backward = True

    def note_parameters(
        self, model: nn.Module, members: list[WatchedModule], arrived: set[str] | None
    ) -> None:
        """Note which layers should learn, and which of their parameters got no gradient.

        `arrived` names those that got one. It is `None` if the backward was not for parameters.
        """
        found = [(m.layer.index, name, p) for m in members for name, p in m.parameters()]
        free = [(i, n, p) for i, n, p in found if p.requires_grad and n not in self.expected.frozen]
        self.with_parameters = {index for index, _, _ in found}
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
        self.parameter_steps += 1

    def _note_non_finite(self, table: Tensor, origin: Tensor, handled: Tensor) -> None:
        counts = table[..., NON_FINITE].sum(1).long()
        bad = counts.any()
        now = torch.cat([origin.new_full((1,), self.steps), origin, counts])
        first = self.first_non_finite.to(now.device, non_blocking=True)
        self.first_non_finite = torch.where(bad & ~handled & (first[0] < 0), now, first)
        kinds = torch.stack([bad & ~handled, bad & handled])
        self.non_finite_steps = self.non_finite_steps.to(now.device, non_blocking=True) + kinds

    def _note_series(self, table: Tensor) -> None:
        norms = torch.where(table[..., COUNT] > 0, table[..., SQUARES].sqrt(), ABSENT)
        entry = StepSeries(self.steps, torch.nn.functional.pad(norms, (0, 1), value=ABSENT))
        self.recent.append(entry)
        if self.watched_steps % self._stride == 0:
            self.sampled.append(entry)
            if len(self.sampled) > SAMPLED:
                self.sampled, self._stride = self.sampled[::2], 2 * self._stride

    def _note_units(self, step: BackwardObservations) -> None:
        for index, peaks in step.unit_peaks.items():
            before, rows = (
                self.steps_without_gradient.get(index),
                self.rows.setdefault(index, deque(maxlen=RECENT)),
            )
            if peaks is None:
                self.steps_without_gradient[index] = None
            elif before is None or before.shape != peaks.shape:
                self.steps_without_gradient[index] = (peaks == 0).long()
            else:
                before = before.to(peaks.device)
                # A NaN is no evidence: a dead unit stays dead, and a live one stays alive.
                still = (peaks == 0) | (peaks.isnan() & (before >= len(rows)))
                self.steps_without_gradient[index] = (before + 1) * still
            rows.append(step.rows[index])

    def _note_order(self, ran: list[int]) -> None:
        """Reorder the layers as they ran. One that did not run stays after its old predecessor."""
        self.called.update(ran)
        followers: dict[int, list[int]] = {leader: [] for leader in (-1, *ran)}
        leader = -1
        for index in self.order:
            if index in followers:
                leader = index
            followers[leader].append(index)
        self.order = [index for group in followers.values() for index in group]
