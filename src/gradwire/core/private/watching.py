"""Private parts of autograd and dispatch that watching relies on."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.aliasing import after_backward, running_node

undispatched: Any = torch._C._DisableTorchDispatch
"""A context in which no `TorchDispatchMode`, such as a selective checkpoint's, sees ops."""


def is_last_hook(tensor: Tensor, key: int) -> bool:
    """Whether the tensor hook with this id runs after all the tensor's others."""
    hooks = tensor._backward_hooks
    return bool(hooks) and next(reversed(hooks)) == key  # type: ignore[arg-type]


class BackwardEnd:
    """Calls `callback` as the running backward ends, and with it all that it is nested in.

    A reentrant checkpoint runs a backward inside a backward. Only autograd keeps this object
    alive, so a dead `weakref` to it means that the pass is over, or has raised.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.handles: list[Any] = []

    @classmethod
    def schedule(cls, callback: Callable[[], None]) -> "weakref.ref[BackwardEnd]":
        """Wait for the running backward, and return a weak reference to the wait."""
        end = cls(callback)
        after_backward(end.ended)
        return weakref.ref(end)

    def ended(self) -> None:
        # Callbacks run outside any node of their own pass, so a running node is an outer pass's.
        outer = running_node()
        following = [] if outer is None else [n for n, _ in outer.next_functions if n is not None]
        if not following:
            self.callback()
        self.handles = [node.register_prehook(self.resumed) for node in following]

    def resumed(self, grads: Any) -> None:
        handles, self.handles = self.handles, []
        for handle in handles:
            handle.remove()
        if handles:
            after_backward(self.ended)
