"""Make a checkpoint's recomputation repeat the decisions of its forward.

By the time a checkpoint recomputes, a rule may have been removed, or a factory may answer
differently. So each checkpoint logs what was decided in its forward, and replays that log.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum
from typing import Any, Generic, Protocol, TypeVar

from gradwire.torch_compat.autograd import backward_id
from gradwire.torch_compat.checkpoint import in_recomputation

Decision = TypeVar("Decision")
ContextFactory = Callable[[], AbstractContextManager[None]]


class CheckpointPhase(Enum):
    """Which of a checkpoint's two runs a call belongs to."""

    FORWARD = "outside checkpoints, or in a non-reentrant one's forward: builds the graph"
    REENTRANT_FORWARD = "runs under no_grad, though gradients will come"
    REENTRANT_RECOMPUTE = "runs in backward, and builds the graph that the gradients go through"
    NONREENTRANT_RECOMPUTE = "runs in backward, only to refill the saved tensors"


class Decider(Generic[Decision]):
    """Decides what to do in each call. A recomputation of the call gets the same decision."""

    active = False

    def decide(self) -> Decision | None:
        """Decide what to do in a new call. `None` leaves the call alone."""
        raise NotImplementedError

    def during_recompute(self) -> AbstractContextManager[None]:
        """Return a context to hold while a checkpoint replays this object's decisions."""
        return nullcontext()

    def next_decision(self) -> tuple[Decision | None, CheckpointPhase]:
        """Return the decision for the call that starts now, new or replayed."""
        state = _STATE
        if state.replaying is not None:
            queue = state.replaying.get(self)
            decision = queue.popleft() if queue else None
        elif not self.active or (backward_id() != -1 and in_recomputation()):
            decision = None  # a recomputation has no log if its forward ran before we attached
        else:
            decision = self.decide()
        for log in state.logs:
            log.append((self, decision))
        return decision, state.phase

    def replay_or(self, decide: Callable[[CheckpointPhase], Decision | None]) -> Decision | None:
        """Like `next_decision`, but call `decide(phase)` whenever there is nothing to replay."""
        state = _STATE
        queue = None if state.replaying is None else state.replaying.get(self)
        decision = queue.popleft() if queue else decide(state.phase)
        for log in state.logs:
            log.append((self, decision))
        return decision


class GraphSettings(Protocol):
    """Settings that a compiled graph reads directly. No decision is made, so none is logged."""

    read_by_graph: bool
    """Set by each run of such a graph."""

    def snapshot(self) -> ContextFactory:
        """Return a function that makes a context in which the settings are as they are now."""


GRAPH_SETTINGS: weakref.WeakSet[GraphSettings] = weakref.WeakSet()
"""A checkpoint around compiled code takes a snapshot of those that the code has read."""

_Log = list[tuple[Decider[Any], Any]]
_Queues = dict[Decider[Any], deque[Any]]


class _ReplayState(threading.local):
    def __init__(self) -> None:
        self.phase = CheckpointPhase.FORWARD
        self.logs: tuple[_Log, ...] = ()  # one for each checkpoint that is in its forward
        self.replaying: _Queues | None = None


_STATE = _ReplayState()


def is_logging() -> bool:
    """Whether this thread is in the forward of a checkpoint."""
    return bool(_STATE.logs)


def is_replaying() -> bool:
    """Whether this thread is in the recomputation of a checkpoint that has a log."""
    return _STATE.replaying is not None


class DecisionLog:
    """The decisions made inside one checkpoint, in order. For `on_checkpoint`."""

    def __init__(self, args: tuple[object, ...], reentrant: bool) -> None:
        self.reentrant = reentrant
        self.decisions: _Log = []
        self.snapshots: list[ContextFactory] = []

    @contextmanager
    def first_run(self) -> Iterator[None]:
        state, phase = _STATE, _STATE.phase
        if self.reentrant and state.replaying is None:
            phase = CheckpointPhase.REENTRANT_FORWARD
        if not state.logs:  # the outermost checkpoint
            for settings in list(GRAPH_SETTINGS):
                settings.read_by_graph = False
        with _in_state(phase, (*state.logs, self.decisions), state.replaying):
            yield
        self.snapshots = [s.snapshot() for s in list(GRAPH_SETTINGS) if s.read_by_graph]

    @contextmanager
    def rerun(self, args: tuple[object, ...]) -> Iterator[None]:
        queues: _Queues = defaultdict(deque)
        for decider, decision in self.decisions:
            queues[decider].append(decision)
        phase = CheckpointPhase.NONREENTRANT_RECOMPUTE
        if self.reentrant:
            phase = CheckpointPhase.REENTRANT_RECOMPUTE
        with ExitStack() as stack:
            for decider in queues:
                stack.enter_context(decider.during_recompute())
            for restored in self.snapshots:
                stack.enter_context(restored())
            stack.enter_context(_in_state(phase, (), queues))
            yield


@contextmanager
def _in_state(
    phase: CheckpointPhase, logs: tuple[_Log, ...], replaying: _Queues | None
) -> Iterator[None]:
    state = _STATE
    before = state.phase, state.logs, state.replaying
    state.phase, state.logs, state.replaying = phase, logs, replaying
    try:
        yield
    finally:
        state.phase, state.logs, state.replaying = before
