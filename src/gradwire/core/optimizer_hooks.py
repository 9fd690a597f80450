"""gradwire's one pair of global optimizer hooks, which reach any optimizer, whenever it was made.

A *guard* keeps entries still: they are copied just before the optimizer moves them and put back
just after. Nothing is stored between steps, so what the user writes there, by loading, converting
or broadcasting, stays. An *observer* only looks, before the update and after the guards are done.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire.core.entry_mask import EntryMask
from gradwire.core.guarded_step import GuardedStep
from gradwire.torch_compat.dynamo import uncompiled
from gradwire.torch_compat.optimizers import stepping_optimizers
from gradwire.torch_compat.patching import Undo
from gradwire.torch_compat.registry import Registry

Guard = Callable[[GuardedStep], None]


class StepObserver(Protocol):
    """Is told once of each `Optimizer.step`, also if a subclass calls `super().step()`."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are there: the step is starting, or its closure has first returned."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The step is over, and the guards have put their entries back."""


def _install_hooks() -> Undo:
    hooks = ExitStack()
    hooks.callback(register_optimizer_step_pre_hook(_before_step).remove)
    hooks.callback(register_optimizer_step_post_hook(_after_step).remove)
    return hooks.close


def _start_guarding() -> Undo:
    release_hooks = _hook_users.add("guards")

    def stop() -> None:
        while _open_steps:
            _open_steps.popitem()[1].abandon()
        release_hooks()

    return stop


_hook_users: Registry[str] = Registry(_install_hooks)
_guards: Registry[Guard] = Registry(_start_guarding)
_observers: Registry[StepObserver] = Registry(lambda: _hook_users.add("observers"))
# A step that raised stays here until that optimizer's next step, or the next change of a hold.
_open_steps: WeakKeyDictionary[Optimizer, GuardedStep] = WeakKeyDictionary()


def guard_steps(guard: Guard, owner: object | None = None) -> Undo:
    """Call `guard(step)` before any optimizer moves parameters, until the undo or `owner`'s end.

    With a closure that is after each evaluation, so it may be several times in one step.
    See `Registry.add` for `owner`.
    """
    return _guards.add(guard, owner)


def keep_still(
    idle: Callable[[set[int]], Iterable[tuple[Tensor, EntryMask]]], owner: object | None = None
) -> Undo:
    """Have each step leave some entries, and their optimizer state, bit for bit as they are.

    Args:
        idle: Given the ids of the stepping optimizer's parameters, returns the entries to leave.
            It is called when a guard is.
        owner: As for `guard_steps`.
    """

    def guard(step: GuardedStep) -> None:
        for parameter, mask in idle(step.ids):
            if id(parameter) in step.ids:
                step.keep(parameter, mask, state=True)

    return guard_steps(guard, owner)


def observe_steps(observer: StepObserver, owner: object | None = None) -> Undo:
    """Tell `observer` of each step, until the undo or the end of `owner`, which may be itself."""
    return _observers.add(observer, owner)


@contextmanager
def between_steps() -> Iterator[None]:
    """Let a block change guarded entries, or the guards, even from a step's closure or hook.

    Entries of this thread's unfinished steps are put back first, and guarded again afterwards.
    """
    running = stepping_optimizers()
    for optimizer, step in list(_open_steps.items()):
        if step.thread == threading.get_ident():
            if any(optimizer is other for other in running):
                step.restore()
            else:
                _open_steps.pop(optimizer).abandon()
    try:
        yield
    finally:
        for optimizer in running if _guards else ():
            step = _step_of(optimizer)
            if not step.in_closure:
                # A closure that began before the hooks were installed may yet bring gradients.
                step.skips_without_grad = False
                _run_guards(step)


def _step_of(optimizer: Optimizer) -> GuardedStep:
    if optimizer not in _open_steps:
        _open_steps[optimizer] = GuardedStep(optimizer)
    return _open_steps[optimizer]


def _run_guards(step: GuardedStep) -> None:
    step.restore()
    try:
        with torch.no_grad():
            for guard in _guards.items():
                guard(step)
    except BaseException:
        step.restore()
        raise


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this is a subclass's call of `super().step()`, which runs the hooks again."""
    return sum(other is optimizer for other in stepping_optimizers()) > 1


@uncompiled
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if _is_nested(optimizer):
        return None
    if (interrupted := _open_steps.pop(optimizer, None)) is not None:
        interrupted.abandon()
    observers = _observers.items()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _before_update(optimizer, observers)
        return None
    # PyTorch's own optimizers evaluate a closure before they move anything. Others may not.
    if _guards and not (step := _step_of(optimizer)).builtin:
        _run_guards(step)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        _before_closure(optimizer)
        loss = closure(*args, **kwargs)
        _before_update(optimizer, observers)
        return loss

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, {**kwargs, "closure": evaluate}


@uncompiled
def _before_closure(optimizer: Optimizer) -> None:
    if (step := _open_steps.get(optimizer)) is not None:
        step.restore()
        step.in_closure = True


@uncompiled
def _before_update(optimizer: Optimizer, untold: list[StepObserver]) -> None:
    while untold:
        untold.pop(0).before_update(optimizer)
    if _guards:
        step = _step_of(optimizer)
        step.in_closure = False
        _run_guards(step)


@uncompiled
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_nested(optimizer):
        return
    if (step := _open_steps.get(optimizer)) is not None:
        step.restore()
        del _open_steps[optimizer]
    for observer in _observers.items():
        observer.after_step(optimizer)
