"""Carry per-forward state into the recomputation of an activation checkpoint."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from gradwire.core.private import checkpoint


class Segment(Protocol):
    """One checkpointed stretch of one forward. It lives as long as that stretch's graph."""

    def first_run(self) -> AbstractContextManager[Any]:
        """Return the context of the run in the forward."""

    def rerun(self, args: tuple[Any, ...]) -> AbstractContextManager[Any]:
        """Return the context of a recomputation, whose `args` may be detached copies."""


Carrier = Callable[[tuple[Any, ...], bool], Segment | None]
"""`carrier(args, reentrant)`, called in the forward as a checkpoint starts."""

_lock = threading.RLock()
_carriers: dict[Carrier, int] = {}
_patch = ExitStack()


def carry(carrier: Carrier) -> Callable[[], None]:
    """Tell `carrier` of each eager checkpoint, and return what undoes that.

    A carrier registered several times is called once. Segments outlive their carrier.
    """
    with _lock:
        if not _carriers:
            _patch.callback(checkpoint.patch(_begin))
        _carriers[carrier] = _carriers.get(carrier, 0) + 1

    def undo() -> None:
        with _lock:
            _carriers[carrier] -= 1
            if not _carriers[carrier]:
                del _carriers[carrier]
            if not _carriers:
                _patch.close()

    return undo


def _begin(
    args: tuple[Any, ...], reentrant: bool
) -> tuple[AbstractContextManager[Any], checkpoint.Rerun]:
    segments = [s for carrier in list(_carriers) if (s := carrier(args, reentrant)) is not None]
    return (
        _all(s.first_run() for s in segments),
        lambda again: _all(s.rerun(again) for s in segments),
    )


@contextmanager
def _all(contexts: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
