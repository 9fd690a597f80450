"""Measure how far the optimizer moves each layer after a watched step."""

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.core.optimizer_hooks import observe_steps
from gradwire.core.shards import local
from gradwire.torch_compat.autograd import backward_id
from gradwire.torch_compat.function_modes import no_torch_function
from gradwire.watching import measure
from gradwire.watching.figures import ABSENT
from gradwire.watching.history import History, StepSeries
from gradwire.watching.layers import WatchedModule


class UpdateMeter:
    """Compares the parameters before and after each optimizer's first step after a watched one."""

    def __init__(self, members: list[WatchedModule], history: History) -> None:
        self._members, self._history = members, history
        self._watched_step: StepSeries | None = None
        self._measured: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since that step
        # By a parameter's id, the squared norms of its change and of its old value.
        self._squares: dict[int, tuple[Tensor | float, Tensor | float]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._optimizer_id = 0  # of the one that the copies were made for
        self._stop_observing = observe_steps(self, owner=self)

    def remove(self) -> None:
        """Stop measuring."""
        self._stop_observing()
        self._copies = []

    def before_update(self, optimizer: Optimizer) -> None:
        """Copy the parameters that the optimizer is about to step, if that is due."""
        recent = self._history.recent
        # If an optimizer steps inside a backward, that backward is not in the history yet.
        if not recent or backward_id() != -1:
            return
        if recent[-1] is not self._watched_step:
            self._watched_step, self._squares = recent[-1], {}
            self._measured.clear()
        if optimizer in self._measured:
            return
        self._measured.add(optimizer)
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        watched = {id(p): p for m in self._members for _, p in m.parameters() if id(p) in stepped}
        if not watched:
            return
        with no_torch_function():
            self._copies = [(p, local(p).clone()) for p in watched.values() if p.grad is not None]
        self._optimizer_id = id(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        """Write each layer's update ratio into the last watched step."""
        if self._copies and id(optimizer) == self._optimizer_id:
            with no_torch_function():
                while self._copies:
                    parameter, old = self._copies.pop()
                    size = measure.sum_of_squares(old)
                    change = measure.sum_of_squares(old.sub_(local(parameter)))
                    self._squares[id(parameter)] = change, size
                self._write_ratios()

    def _write_ratios(self) -> None:
        layers: list[int] = []
        values: list[Tensor | float] = []
        for member in self._members:
            own = {id(p): p for _, p in member.parameters()}
            if own.keys() & self._squares.keys():
                for key, p in own.items():
                    layers.append(member.layer.index)
                    values += self._squares.get(key) or (0.0, measure.sum_of_squares(local(p)))
        series = self._history.recent[-1].series
        pairs = measure.stacked(values, series.device).view(-1, 2)
        sums = pairs.new_zeros(len(series), 2)
        change, size = sums.index_add_(0, measure.to_device(layers, series.device), pairs).unbind(1)
        with self._history.lock:
            series[:, -1] = torch.where(size == 0, ABSENT, (change / size).sqrt())
            self._history.updates += 1
