"""Measure how far the optimizer moves each layer after a watched step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire.core.private.aliasing import unobserved
from gradwire.core.private.optimizers import uncompiled
from gradwire.core.shards import local
from gradwire.watching import measure
from gradwire.watching.figures import ABSENT
from gradwire.watching.layers import Member
from gradwire.watching.ledger import Entry, Ledger


class Updates:
    """Copies the watched parameters before the first optimizer step that follows a watched one."""

    def __init__(self, members: list[Member], ledger: Ledger) -> None:
        self.members, self.ledger = members, ledger
        self.entry: Entry | None = None
        self.moves: dict[int, Any] = {}
        self.served: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.unhook_after: Callable[[], object] = lambda: None
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.stepping = 0
        self.unhook_before = _hook(register_optimizer_step_pre_hook, self._before)

    def remove(self) -> None:
        """Remove the hooks."""
        self.unhook_before()
        self.unhook_after()
        self.copies = []

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._start(optimizer)
            return None
        # The backward is still to come, and the copies should not add to its peak of memory.
        started = self._started_by(optimizer, closure)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": started}
        return (args[0], started, *args[2:]), kwargs

    def _started_by(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        first = True

        def started() -> Any:
            nonlocal first
            loss = closure()
            if first:
                first = False
                self._start(optimizer)
            return loss

        return started

    def _start(self, optimizer: Optimizer) -> None:
        if not self.ledger.recent:
            return
        if self.ledger.recent[-1] is not self.entry:
            self.entry, self.moves = self.ledger.recent[-1], {}
            self.served.clear()
        if optimizer in self.served:
            return
        self.served.add(optimizer)
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        mine = {id(p): p for m in self.members for _, p in m.parameters() if id(p) in stepped}
        if not mine:
            return
        with unobserved():
            self.copies = [(p, local(p).clone()) for p in mine.values() if p.grad is not None]
        self.stepping = id(optimizer)
        # Registered anew, so that it runs after the hooks that put held entries back.
        self.unhook_after()
        self.unhook_after = _hook(register_optimizer_step_post_hook, self._after)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self.copies and id(optimizer) == self.stepping:
            with unobserved():
                self._finish(self.copies)

    def _finish(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        while copies:
            parameter, old = copies.pop()
            size = measure.squares(old)
            self.moves[id(parameter)] = (measure.squares(old.sub_(local(parameter))), size)
        cells, values = [], []
        for member in self.members:
            mine = {id(p): p for _, p in member.parameters()}
            if mine.keys() & self.moves.keys():
                for key, parameter in mine.items():
                    cells.append(member.layer.index)
                    values += self.moves.get(key) or (0.0, measure.squares(local(parameter)))
        series = self.ledger.recent[-1].series
        moves = measure.stacked(values, series.device).view(-1, 2)
        sums = moves.new_zeros(len(series), 2)
        moved, size = sums.index_add_(0, measure.sent(cells, series.device), moves).unbind(1)
        with self.ledger.lock:
            series[:, -1] = torch.where(size == 0, ABSENT, (moved / size).sqrt())
            self.ledger.updates += 1


def _hook(register: Callable[[Any], Any], method: Any) -> Callable[[], object]:
    """Register a global hook that keeps no model alive, and return what undoes that."""
    weak = weakref.WeakMethod(method)
    handle = register(uncompiled(lambda *call: None if (alive := weak()) is None else alive(*call)))
    return weakref.finalize(method.__self__, handle.remove)
