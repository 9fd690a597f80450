"""Show one thread stand-ins for a module's parameters or buffers, for the length of a call.

A stand-in is made when the module first reads the tensor. By then FSDP has gathered it and a
lazy module has made it. Other threads go on seeing the real tensors.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.names import named_modules
from gradwire.core.private import stores
from gradwire.edges.nests import Key


class Frame:
    """One call's stand-ins for the tensors of a module and its descendants."""

    store = stores.PARAMETERS

    def __init__(self, module: nn.Module) -> None:
        self.owners: dict[nn.Module, Key] = {}
        for name, owner in named_modules(module):
            self.owners.setdefault(owner, tuple(name.split(".")) if name else ())
        self.segment: object = None
        """The reentrant checkpoint, inside the call, that is in its first run."""

    def stand_in(self, key: Key, tensor: Tensor) -> Tensor:
        """Return what the module should see in place of `tensor`."""
        raise NotImplementedError

    def forget(self) -> None:
        """Drop the stand-ins: the call, or a recomputation of part of it, is over."""


class _State(threading.local):
    def __init__(self) -> None:
        self.frames: tuple[Frame, ...] = ()


_STATE = _State()
_lock = threading.Lock()
# A recurrent layer caches its weights on itself, so its calls take turns while it has stand-ins.
_recurrent = threading.RLock()


class _Lens(dict[str, Any]):
    """Stands for a module's dict of tensors. Writes go to that dict too."""

    def __init__(self, module: nn.Module, store: str) -> None:
        self.module, self.store, self.real, self.users = module, store, vars(module)[store], 0
        super().__init__(self.real)

    def __getitem__(self, name: str) -> Any:
        tensor, frames = self.real[name], _STATE.frames
        if tensor is None or nn.parameter.is_lazy(tensor):
            return tensor
        _STATE.frames = ()  # a rule's factory, or routing, reads the real ones
        try:
            for frame in frames:
                if frame.store == self.store and self.module in frame.owners:
                    tensor = frame.stand_in((*frame.owners[self.module], name), tensor)
        finally:
            _STATE.frames = frames
        return tensor

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]

    def __setitem__(self, name: str, value: Any) -> None:
        self.real[name] = value
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        del self.real[name]
        super().__delitem__(name)

    def __reduce__(self) -> Any:
        return dict, (list(self.real.items()),)


def real_tensors(module: nn.Module, store: str = stores.PARAMETERS) -> dict[str, Any]:
    """Return the module's own dict of tensors, whatever stands in for them."""
    tensors = vars(module)[store]
    return tensors.real if isinstance(tensors, _Lens) else tensors  # type: ignore[no-any-return]


@contextmanager
def looking_through(frame: Frame) -> Iterator[None]:
    """Have this thread see the frame's stand-ins."""
    store = frame.store
    modules = [module for module in frame.owners if vars(module)[store]]
    with _lock:
        for module in modules:
            if not isinstance(vars(module)[store], _Lens):
                vars(module)[store] = _Lens(module, store)
            vars(module)[store].users += 1
    before = _STATE.frames
    try:
        _STATE.frames = (*before, frame)
        with ExitStack() as stack:
            for module in modules:
                if isinstance(module, nn.RNNBase) and store == stores.PARAMETERS:
                    stack.enter_context(_recurrent)
                    stack.enter_context(stores.recached(module))
            yield
    finally:
        _STATE.frames = before
        with _lock:
            for module in modules:
                lens = vars(module)[store]
                lens.users -= 1
                if not lens.users:
                    vars(module)[store] = lens.real
        frame.forget()


def call_through(frame: Frame, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that sees the frame's stand-ins, in eager or in traced code."""
    if not torch.compiler.is_dynamo_compiling():
        with looking_through(frame):
            return function(*args)
    return stores.swapped(frame.owners, frame.store, frame.stand_in, function, args)


class _Segment:
    """A checkpoint inside a call: its recomputation comes after the call has ended."""

    def __init__(self, frames: tuple[Frame, ...], reentrant: bool) -> None:
        self.frames, self.reentrant = frames, reentrant

    @contextmanager
    def first_run(self) -> Iterator[None]:
        before = [frame.segment for frame in self.frames]
        for frame in self.frames if self.reentrant else ():
            frame.segment = object()
        try:
            yield
        finally:
            for frame, segment in zip(self.frames, before, strict=True):
                frame.segment = segment

    @contextmanager
    def rerun(self, args: tuple[Any, ...]) -> Iterator[None]:
        with ExitStack() as stack:
            for frame in self.frames:
                if frame not in _STATE.frames:
                    stack.enter_context(looking_through(frame))
            yield


def carrier(args: tuple[Any, ...], reentrant: bool) -> _Segment | None:
    """Carry the open frames into a checkpoint's recomputation."""
    return _Segment(_STATE.frames, reentrant) if _STATE.frames else None
