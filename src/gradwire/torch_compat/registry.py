"""Callbacks that need a process-wide hook or patch, which is in place only while there are any."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Generic, TypeVar

from torch import nn

from gradwire.torch_compat.optimizers import is_step_frame
from gradwire.torch_compat.patching import Undo, is_patching, patch_lock

T = TypeVar("T")


class _Entry(Generic[T]):
    """Makes an item weakly referable. It lives as long as any registration of that item."""

    def __init__(self, item: T) -> None:
        self.item = item


class _Registrations(dict[object, object]):
    """The entries that one owner keeps alive. A plain `dict` cannot be weakly referenced."""


class Registry(Generic[T]):
    """Calls `install()` when its first item comes, and the undo of that when its last one goes."""

    def __init__(self, install: Callable[[], Undo]) -> None:
        self._install = install
        self._uninstall: Undo | None = None
        self._entries: weakref.WeakValueDictionary[int, _Entry[T]] = weakref.WeakValueDictionary()
        self._unowned = _Registrations()

    def add(self, item: T, owner: object | None = None) -> Undo:
        """Register `item` until the undo is called, or until `owner` is garbage collected.

        `owner` is an object of gradwire's that the model keeps alive, not the model itself: the
        only strong reference to `item` goes in its `__dict__`. So `item` may refer to the model.
        """
        registrations, token = self._unowned, object()
        with patch_lock():
            if self._uninstall is None:
                self._uninstall = self._install()
            if (entry := self._entries.get(id(item))) is None:
                entry = self._entries[id(item)] = _Entry(item)
                weakref.finalize(entry, self._uninstall_when_safe).atexit = False
            if owner is not None:
                registrations = vars(owner).setdefault("_registrations", _Registrations())
            registrations[token] = entry
        reference = weakref.ref(registrations)

        def undo() -> None:
            with patch_lock():
                if (alive := reference()) is not None:
                    alive.pop(token, None)
                self._uninstall_if_empty()

        return undo

    def items(self) -> list[T]:
        """List the items, oldest first. An object that was added several times comes once."""
        return [entry.item for ref in self._entries.valuerefs() if (entry := ref()) is not None]

    def __bool__(self) -> bool:
        return any(ref() is not None for ref in self._entries.valuerefs())

    def _uninstall_if_empty(self) -> None:
        with patch_lock():
            if self._uninstall is not None and not self:
                uninstall, self._uninstall = self._uninstall, None
                uninstall()

    def _uninstall_when_safe(self) -> None:
        """Uninstall from a finalizer, which can interrupt any code."""
        if self._uninstall is None or self:
            return
        if is_patching() or _may_be_calling_global_hooks():
            cycle = _Registrations()
            cycle[None] = cycle  # the next garbage collection frees it, and so tries again
            weakref.finalize(cycle, self._uninstall_when_safe).atexit = False
        else:
            self._uninstall_if_empty()


def _may_be_calling_global_hooks() -> bool:
    """Whether a thread may be looping over a dict of global hooks, which must not change then.

    The loops are in `torch/optim/optimizer.py` and `torch/nn/modules/module.py`.
    """
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if is_step_frame(frame) or frame.f_code in _REGISTERING:
                return True
            frame = frame.f_back
    return False


_REGISTERING = [
    method.__code__
    for method in (nn.Module.register_parameter, nn.Module.add_module, nn.Module.__setattr__)
]
