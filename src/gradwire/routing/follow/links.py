"""How an operand's axes reach an op's result, and the tag that follows from that."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.rows import MIXED, REDUCED, UNKNOWN, Fault, Rows, RowsOf
from gradwire.routing.follow.tracks import (
    EXAMPLES,
    Shape,
    Track,
    agree_along,
    from_grid,
    merge,
    to_grid,
)

SUMMED = -1  # the axis is reduced away
CONTRACTED = -2  # the axis is gone, and each result depends on all of it


def blended(dim: int) -> int:
    """Say that an axis becomes `dim`, each result depending on all of it. Its own inverse."""
    return -3 - dim


Move = tuple[int, ...] | Callable[[Track], Track | None] | None
"""The fate of each axis; or a function that moves a track; or `None` if it is not known."""

Link = tuple[Tensor, Move]


class Each(NamedTuple):
    """Separate links for each of an op's results."""

    links: Callable[[int], list[Link]]


Rule = Callable[[Call, Any, RowsOf], list[Link] | Each]
"""`rule(call, first result, rows_of)`. An operand without a link does not affect the values."""


class Witness(Protocol):
    """What `join` needs of the batch that is being followed."""

    def rows_of(self, value: Any) -> Rows | None:
        """Return an argument's tag."""

    def place(self, op: str) -> str:
        """Describe the running op for a message."""

    def confirm(self, guesses: tuple[str, ...]) -> None:
        """Note that these inputs have met the first input, example by example."""

    def align(self, sequences: tuple[int, ...]) -> None:
        """Note that these further inputs' tokens have met the first input's, one by one."""

    def doubt(self, track: Track, op: str) -> None:
        """Note a new track whose entries may be shared, if that cannot be checked now."""


def aligned(tensor: Tensor, ndim: int) -> Link:
    """Link an operand that broadcasts against a result of this rank."""
    return tensor, tuple(range(ndim - tensor.ndim, ndim))


def _move(track: Track, move: Move, old: Shape, new: Shape) -> tuple[Track | None, str]:
    """Return the track in the result, and the kind of fault that it met on the way, if any."""
    if track.sole():
        return track, ""
    if move is None:
        return None, UNKNOWN if len(new) else REDUCED
    if not isinstance(move, tuple):
        moved = move(track)
        return moved, "" if moved is not None else MIXED
    kind, dims = "", []
    for d in track.dims:
        to = move[d]
        if to < CONTRACTED:
            kind, to = MIXED, blended(to)
        dims.append(CONTRACTED if to >= 0 and new[to] != old[d] else to)
    gone = [d for d, to in zip(track.dims, dims, strict=True) if to < 0]
    if not gone:
        return track.at(tuple(dims)), kind
    if track.ids is not None:  # the entries summed together may all have one owner
        rest = from_grid(track.seq, agree_along(to_grid(track, old), gone))
        if rest is not None:
            return _move(rest, move, old, new)
    return None, MIXED if CONTRACTED in dims and len(new) else REDUCED


def _with_token(tokens: list[Track], clashed: list[int], track: Track, shape: Shape) -> None:
    for i, other in enumerate(tokens):
        if other.seq != track.seq:
            continue
        if bool(other.dims) != bool(track.dims):  # one position, broadcast over all of them
            tokens[i] = other if other.dims else track
            return
        if not track.dims or any(d in other.dims for d in track.dims):
            merged = merge(other, track, shape)
            if merged is None:
                clashed.append(track.seq)
            else:
                tokens[i] = merged
            return
    tokens.append(track)


def _worse(first: Fault | None, second: Fault | None) -> Fault | None:
    if first is None or (second is not None and second.crossed and not first.crossed):
        return second
    return first


def join(links: list[Link], shape: Shape, op: str, witness: Witness) -> Rows | None:
    """Return the tag of a result of this shape."""
    looked_up = [(t, move, witness.rows_of(t)) for t, move in links]
    tagged = [(t, move, rows) for t, move, rows in looked_up if rows is not None]
    firm = [entry for entry in tagged if not entry[2].hint()]
    example: Track | None = None
    fault: Fault | None = None
    lost: list[Rows] = []
    tokens: list[Track] = []
    clashed: list[int] = []
    guesses: tuple[str, ...] = ()
    live = sure = False
    for tensor, move, rows in firm or tagged:
        live = live or rows.live
        if rows.example is None:
            lost.append(rows)
            continue
        track, kind = _move(rows.example, move, tensor.shape, shape)
        own = rows.fault
        if kind and not (own is not None and own.crossed):
            where = op if kind == REDUCED and not len(shape) else witness.place(op)
            own = Fault(kind, where, rows.live and kind != REDUCED)
        if track is None:
            lost.append(Rows(None, (), rows.live, (), own))
            continue
        fault = _worse(fault, own)
        merged = track if example is None else merge(example, track, shape)
        if merged is None:
            fault = _worse(fault, Fault(MIXED, witness.place(op), live))
        else:
            if merged.ids is not None and merged.ids is not rows.example.ids:
                witness.doubt(merged, op)
            example = merged
        sure = sure or not rows.guesses
        guesses += tuple(name for name in rows.guesses if name not in guesses)
        for token in rows.tokens:
            moved = _move(token, move, tensor.shape, shape)[0] if move is not None else None
            if moved is not None:
                _with_token(tokens, clashed, moved, shape)
    for rows in lost:
        own = rows.fault
        assert own is not None
        if example is None:
            fault = _worse(fault, own)
        elif own.kind != UNKNOWN or rows.live:  # else as good as a constant
            kind = MIXED if own.kind == REDUCED else own.kind
            fault = _worse(fault, Fault(kind, own.op, rows.live))
    if not firm and (fault is not None or example is None):
        return None
    if sure and guesses:
        if fault is None or not fault.crossed:
            witness.confirm(guesses)
        guesses = ()
    kept = tuple(t for t in tokens if t.seq not in clashed)
    for own_tokens in [t for t in kept if t.seq == 0] if len(kept) > 1 else ():
        witness.align(tuple(t.seq for t in kept if t.seq < EXAMPLES and t.same(own_tokens)))
        kept = tuple(t for t in kept if t.seq >= 0 or not t.same(own_tokens))
    return Rows(example, kept, live, guesses, fault)
