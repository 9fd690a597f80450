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
from torch.utils.hooks import RemovableHandle

from gradwire.core.private.aliasing import backward_id, unobserved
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
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.stepping = 0
        _live.add(self)
        if _before not in _hooks:
            _hooks[_before] = register_optimizer_step_pre_hook(uncompiled(_before))

    def remove(self) -> None:
        """Stop measuring, and remove the hooks if nothing else needs them."""
        _live.discard(self)
        self.copies = []
        while _hooks and not _live:
            _hooks.popitem()[1].remove()

    def start(self, optimizer: Optimizer) -> None:
        """Copy the parameters that the optimizer is about to step, if that is due."""
        # An optimizer that steps inside a backward comes before that backward's entry.
        if not self.ledger.recent or backward_id() != -1:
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
        if _after in _hooks:
            _hooks[_after].remove()
        _hooks[_after] = register_optimizer_step_post_hook(uncompiled(_after))

    def finish(self, optimizer: Optimizer) -> None:
        """Write down how far the copied parameters have moved."""
        if self.copies and id(optimizer) == self.stepping:
            with unobserved():
                self._finish(self.copies)

    def _finish(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        while copies:
            parameter, old = copies.pop()
            size = measure.squares(old)
            self.moves[id(parameter)] = (measure.squares(old.sub_(local(parameter))), size)
        cells: list[int] = []
        values: list[Tensor | float] = []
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


# One pair of hooks serves all watchers. A hook for each would have to go when its model is
# collected, which may happen while an optimizer iterates over the hooks.
_live: weakref.WeakSet[Updates] = weakref.WeakSet()
_hooks: dict[Callable[..., Any], RemovableHandle] = {}


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    waiting = list(_live)

    def start() -> None:
        while waiting:
            waiting.pop().start(optimizer)

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not waiting or not callable(closure):
        return start()

    # The backward is still to come, and the copies should not add to its peak of memory.
    def started() -> Any:
        loss = closure()
        start()
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": started}
    return (args[0], started, *args[2:]), kwargs


def _after(optimizer: Optimizer, *_: Any) -> None:
    for updates in list(_live):
        updates.finish(optimizer)
