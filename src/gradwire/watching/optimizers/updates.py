"""Measure how far the optimizer moves each layer after a watched step."""

from collections import defaultdict

import torch
from torch import Tensor

from gradwire.core.shards import local
from gradwire.watching import measure
from gradwire.watching.figures import ABSENT
from gradwire.watching.history import History, StepSeries
from gradwire.watching.layers import WatchedModule
from gradwire.watching.optimizers.record import LearningRate, Update


class UpdateMeter:
    """Compares the parameters before and after the optimizer steps that follow a watched step."""

    def __init__(self, members: list[WatchedModule], history: History) -> None:
        self._members, self._history = members, history
        self._step: StepSeries | None = None
        self._rates: dict[int, LearningRate] = {}  # by `id`, of the parameters copied since then
        self._measured: list[int] = []  # the same ids, as in `_squares`
        self._squares: list[Tensor] = []  # of each one's change, and of its old value
        self.copies: list[tuple[list[Tensor], Tensor]] = []
        """Some parameters and their old values, stacked if there are several."""

    def copy(self, parameters: list[tuple[Tensor, LearningRate]]) -> None:
        """Copy these parameters, except those already copied since the last watched step."""
        if (step := self._history.recent[-1]) is not self._step:
            self._step, self._rates, self._measured, self._squares = step, {}, [], []
        groups: defaultdict[object, list[Tensor]] = defaultdict(list)
        for parameter, rate in parameters:
            if id(parameter) not in self._rates:
                self._rates[id(parameter)] = rate
                groups[_stacking_key(parameter)].append(parameter)
        for group in groups.values():
            self.copies.append((group, _values(group) if group[1:] else _values(group).clone()))

    def compare(self) -> None:
        """Drop the copies, and write each layer's update ratio into the history."""
        copies, self.copies = self.copies, []
        if not copies or self._step is None:
            return
        device = self._step.series.device
        while copies:
            group, old = copies.pop()
            new = _values(group)
            if (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device):
                squares = measure.row_squares if group[1:] else measure.sum_of_squares
                size = squares(old)
                self._squares.append(torch.stack([squares(old.sub_(new)), size], 1).to(device))
                self._measured += map(id, group)
        if self._measured:
            self._write_ratios(self._step)

    def _write_ratios(self, step: StepSeries) -> None:
        rows = {key: row for row, key in enumerate(self._measured)}
        squares, device = list(self._squares), step.series.device
        places, rates = [], {}
        for member in self._members:
            own = {id(parameter): parameter for _, parameter in member.parameters()}
            if (stepped := next((key for key in own if key in self._rates), None)) is None:
                continue
            rates[member.layer.index] = self._rates[stepped]
            for key, parameter in own.items():
                if key not in rows:  # it did not move, but counts towards the layer's size
                    rows[key] = len(rows)
                    size = measure.sum_of_squares(parameter).to(device)
                    squares.append(torch.nn.functional.pad(size, (1, 0))[None])
                count = parameter.numel() if _is_plain(parameter) else local(parameter).numel()
                places.append((member.layer.index, rows[key], count))
        if not places:
            return
        layers, sources, counts = measure.to_device(places, device).T
        parts = torch.cat([torch.cat(squares)[sources], counts[:, None]], 1)
        sums = parts.new_zeros(len(step.series), 3).index_add_(0, layers, parts)
        ratios = torch.where(sums[:, 1] == 0, ABSENT, (sums[:, 0] / sums[:, 1]).sqrt())
        self._history.add_update(step, Update(step.step, ratios, rates), sums)


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided


def _stacking_key(parameter: Tensor) -> object:
    """Return a key that small parameters share if they can be stacked and measured together."""
    small = _is_plain(parameter) and 0 < parameter.numel() <= measure.SMALL
    if small and parameter.is_floating_point():
        return parameter.shape, parameter.dtype, parameter.device
    return id(parameter)


def _values(group: list[Tensor]) -> Tensor:
    return torch.stack(group) if group[1:] else local(group[0])
