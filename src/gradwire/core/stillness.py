"""Keep entries still across the step of any `torch.optim` optimizer, whenever it was made.

The entries are copied just before the optimizer moves them and put back just after. Between steps
nothing is stored, so whatever the user writes there, by loading, converting or broadcasting, holds.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire.core.cover import Cover
from gradwire.core.private.optimizers import stepping, uncompiled
from gradwire.core.step import Step

Before = Callable[[Step], None]

_lock = threading.RLock()
_guards: dict[object, Before] = {}
_hooks = ExitStack()
_installed = False
_open: WeakKeyDictionary[Optimizer, Step] = WeakKeyDictionary()


def guard(before: Before) -> Callable[[], None]:
    """Call `before(step)` whenever an optimizer is about to move its parameters.

    With a closure that is after each evaluation, so it may be several times in one step.
    Return the undo.
    """
    global _installed
    key = object()
    with _lock:
        _guards[key] = before
        if not _installed:
            _hooks.callback(register_optimizer_step_pre_hook(_before_step).remove)
            _hooks.callback(register_optimizer_step_post_hook(_after_step).remove)
            _installed = True

    def undo() -> None:
        global _installed
        with _lock:
            _guards.pop(key, None)
            if _guards:
                return
            for step in list(_open.values()):
                step.abandon()
            _open.clear()
            _hooks.close()
            _installed = False

    return undo


def keep_still(idle: Callable[[set[int]], Iterable[tuple[Tensor, Cover]]]) -> Callable[[], None]:
    """Have each step leave some entries, and their optimizer state, bit for bit. Return the undo.

    Args:
        idle: Given the ids of the stepping optimizer's parameters, returns the entries to leave.
            It is asked after a closure has run, so several times in one step of LBFGS.
    """

    def before(step: Step) -> None:
        for parameter, cover in idle(step.ids):
            if id(parameter) in step.ids:
                step.keep(parameter, cover, state=True)

    return guard(before)


@contextmanager
def between_steps() -> Iterator[None]:
    """Change what is guarded, also from a closure or a hook of a step in progress."""
    running = stepping()
    for optimizer, step in list(_open.items()):
        if step.thread == threading.get_ident():
            if any(optimizer is other for other in running):
                step.restore()
            else:
                _open.pop(optimizer).abandon()
    try:
        yield
    finally:
        for optimizer in running if _guards else ():
            step = _step_of(optimizer)
            if not step.evaluating:
                step.trusted = False  # gradients may yet come, from a closure that began unguarded
                _begin(step)


def _step_of(optimizer: Optimizer) -> Step:
    if optimizer not in _open:
        _open[optimizer] = Step(optimizer)
    return _open[optimizer]


def _begin(step: Step) -> None:
    step.restore()
    try:
        with torch.no_grad():
            for before in list(_guards.values()):
                before(step)
    except BaseException:
        step.restore()
        raise


def _nested(optimizer: Optimizer) -> bool:
    """Whether this is a subclass's call of `super().step()`, which runs the hooks again."""
    return sum(other is optimizer for other in stepping()) > 1


@uncompiled
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if _nested(optimizer):
        return None
    if (interrupted := _open.pop(optimizer, None)) is not None:
        interrupted.abandon()
    step = _step_of(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # PyTorch's own optimizers evaluate a closure before they move anything.
    if not (callable(closure) and step.builtin):
        _begin(step)
    if not callable(closure):
        return None

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        _enter_closure(optimizer)
        loss = closure(*args, **kwargs)
        _leave_closure(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, {**kwargs, "closure": evaluate}


@uncompiled
def _enter_closure(optimizer: Optimizer) -> None:
    if (step := _open.get(optimizer)) is not None:
        step.restore()
        step.evaluating = True


@uncompiled
def _leave_closure(optimizer: Optimizer) -> None:
    if _installed:  # the closure may have removed the last guard
        step = _step_of(optimizer)
        step.evaluating = False
        _begin(step)


@uncompiled
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _nested(optimizer) and (step := _open.get(optimizer)) is not None:
        step.restore()
        del _open[optimizer]
