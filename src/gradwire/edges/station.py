"""An attachment to one module, and how its decisions reach a checkpoint's recomputation."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch
from torch import nn

from gradwire.core.calls import Proceed, intercept
from gradwire.core.private.aliasing import backward_id, in_recomputation
from gradwire.core.private.tracing import inline_only, make_room, set_frame_compiler
from gradwire.core.replay import carry
from gradwire.edges import lens
from gradwire.edges.labels import Label


class Run(Enum):
    """Which run of a forward a call belongs to."""

    ONLY = "the forward itself, or the first run of a non-reentrant checkpoint"
    EARLY = "the first run of a reentrant checkpoint, which records no graph"
    LATE = "the recomputation of a reentrant checkpoint, which carries the gradients"
    SPARE = "the recomputation of a non-reentrant checkpoint, which only refills saved tensors"


Entry = tuple[Any, Any]
"""Who decided, and what."""


class _State(threading.local):
    def __init__(self) -> None:
        self.run = Run.ONLY
        self.writing: tuple[list[Entry], ...] = ()
        self.reading: dict[Any, deque[Any]] | None = None


_STATE = _State()
_lock = threading.RLock()
TRACED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The stations whose decisions a compiled graph makes for itself, and so leaves off the tape."""


class Station:
    """Stands around one module's calls. Each forward gets a plan, which its reruns get again."""

    def __init__(self, name: str, module: nn.Module, depth: int) -> None:
        self.module, self.depth = module, depth
        self.label = Label(name, module)
        self.active = False
        self._holds = 0
        self._undo = ExitStack()

    def plan(self) -> Any:
        """Decide what to do in a forward that starts now. `None`: nothing."""
        raise NotImplementedError

    def perform(
        self, plan: Any, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Carry out a plan around `proceed`."""
        raise NotImplementedError

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do both, in code that Dynamo is tracing."""
        return proceed(args, kwargs)

    def open(self) -> None:
        """Attach to the module."""
        self.hold()
        self.active = True

    def close(self) -> None:
        """Detach from the module. Calling it again does nothing."""
        if self.active:
            self.active = False
            self.release()

    def hold(self) -> None:
        """Stay on the module until `release`, active or not."""
        with _lock:
            if not self._holds:
                self._undo.callback(intercept(self.module, self.intercept, self.depth))
                self._undo.callback(carry(_Tape))
                self._undo.callback(carry(lens.carrier))
            self._holds += 1

    def release(self) -> None:
        """Undo one `hold`."""
        with _lock:
            self._holds -= 1
            if not self._holds:
                self._undo.close()

    @inline_only
    def intercept(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle one call. If Dynamo cannot trace all of it, only `proceed` is left to Dynamo."""
        compiler = None
        try:  # which also stops Dynamo from splitting the call at a graph break
            if torch.compiler.is_dynamo_compiling():
                make_room()
                return self.trace(proceed, args, kwargs)
            compiler = set_frame_compiler(None)
            if compiler is not None:
                proceed = _compiled_by(compiler, proceed)
            # An exported program is a copy of the model, and copies are plain.
            plan, run = (None, Run.ONLY) if torch.compiler.is_exporting() else self.next_plan()
            if plan is None:
                return proceed(args, kwargs)
            return self.perform(plan, run, proceed, args, kwargs)
        finally:
            if compiler is not None:
                set_frame_compiler(compiler)

    def next_plan(self) -> tuple[Any, Run]:
        """Return the plan of the call that starts now, new or replayed."""
        state = _STATE
        if state.reading is not None:
            queue = state.reading.get(self)
            plan = queue.popleft() if queue else None
        elif not self.active or (backward_id() != -1 and in_recomputation()):
            plan = None  # a recomputation with no tape: its forward ran before we attached
        else:
            plan = self.plan()
        for entries in state.writing:
            entries.append((self, plan))
        return plan, state.run


def _compiled_by(compiler: Any, proceed: Proceed) -> Proceed:
    def resume(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        set_frame_compiler(compiler)
        try:
            return proceed(args, kwargs)
        finally:
            set_frame_compiler(None)

    return resume


class _Tape:
    """The plans of the calls inside one checkpoint, in order."""

    def __init__(self, args: tuple[Any, ...], reentrant: bool) -> None:
        self.entries: list[Entry] = []
        self.reentrant = reentrant
        self.compiled: list[Callable[[], AbstractContextManager[Any]]] = []

    @contextmanager
    def first_run(self) -> Iterator[None]:
        state = _STATE
        run = Run.EARLY if self.reentrant and state.reading is None else state.run
        for station in () if state.writing else list(TRACED):
            station.in_graph = False
        with _running(run, (*state.writing, self.entries), state.reading):
            yield
        self.compiled = [station.as_now() for station in list(TRACED) if station.in_graph]

    @contextmanager
    def rerun(self, args: tuple[Any, ...]) -> Iterator[None]:
        reading: dict[Any, deque[Any]] = defaultdict(deque)
        for station, plan in self.entries:
            reading[station].append(plan)
        with ExitStack() as stack:
            for station in reading:  # some may have been removed since the forward
                if isinstance(station, Station):
                    station.hold()
                    stack.callback(station.release)
            for restored in self.compiled:
                stack.enter_context(restored())
            stack.enter_context(_running(Run.LATE if self.reentrant else Run.SPARE, (), reading))
            yield


@contextmanager
def _running(run: Run, writing: tuple[list[Entry], ...], reading: Any) -> Iterator[None]:
    state = _STATE
    before = state.run, state.writing, state.reading
    state.run, state.writing, state.reading = run, writing, reading
    try:
        yield
    finally:
        state.run, state.writing, state.reading = before


def replayed(who: Any, decide: Callable[[Run], Any]) -> Any:
    """Return `decide(run)`, or in a recomputation with a tape, what it returned in the forward."""
    state = _STATE
    queue = None if state.reading is None else state.reading.get(who)
    plan = queue.popleft() if queue else decide(state.run)
    for entries in state.writing:
        entries.append((who, plan))
    return plan


def is_taping() -> bool:
    """Whether this thread is in the first run of a checkpoint."""
    return bool(_STATE.writing)


def is_replaying() -> bool:
    """Whether this thread is in the recomputation of a checkpoint that has a tape."""
    return _STATE.reading is not None


class Shared(Station):
    """The one station of its kind on a module, which holds every handle's entry in order."""

    def __init__(self, name: str, module: nn.Module, depth: int) -> None:
        super().__init__(name, module, depth)
        self.entries: tuple[Any, ...] = ()

    @classmethod
    def on(cls, module: nn.Module) -> "Shared | None":
        """Return the module's station of this kind, if it has one."""
        return _shared.get((cls, id(module)))

    @classmethod
    def add(
        cls, name: str, module: nn.Module, depth: int, entry: Any, first: bool = False
    ) -> Callable[[], None]:
        """Add an entry to the module's station, and return what undoes that."""
        with _lock:
            station = cls.on(module) or cls(name, module, depth)
            if not station.active:
                station.open()
            _shared[cls, id(module)] = station
            station.entries = (entry, *station.entries) if first else (*station.entries, entry)

        def undo() -> None:
            with _lock:
                station.entries = tuple(e for e in station.entries if e is not entry)
                if not station.entries:
                    station.close()

        return undo


_shared: weakref.WeakValueDictionary[tuple[type, int], Shared] = weakref.WeakValueDictionary()
