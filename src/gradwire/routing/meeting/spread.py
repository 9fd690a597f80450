"""An op that broadcasts its weights over the examples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwire.ops import Call
from gradwire.routing import silence
from gradwire.routing.derived import Weight, origin, silenced, view_of
from gradwire.routing.follow.links import Link, join
from gradwire.routing.follow.rows import Rows, replaced, tensors_in
from gradwire.routing.meeting.rerun import rerun_use
from gradwire.routing.sites import (
    SpreadSite,
    functional,
)

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


def spread_use(
    tracker: Tracker, func: Any, call: Call, in_place: bool, links: list[Link]
) -> tuple[Any] | None:
    """Give each example its own copy of each weight, then run the op as it is."""
    shape = [1] * max(t.ndim for t, _ in links)
    for tensor, move in links:
        for length, to in zip(tensor.shape, move, strict=True):  # type: ignore[arg-type]
            if to >= 0 and length != 1 and (shape[to] == 1 or length > shape[to]):
                shape[to] = length
    rows = join(links, shape, call.name, tracker)
    if rows is None:
        return None
    like = [t for t, _ in links if t.ndim and t.is_floating_point()]
    copies: list[tuple[Tensor, Tensor]] = []
    for tensor, move in links:
        tag = tracker.weight_of(tensor)
        if tag is None:
            continue
        assert isinstance(move, tuple)
        open_dims = [*range(len(shape) - tensor.ndim), *move]
        if rows.example is not None and any(d not in open_dims for d in rows.example.dims):
            return rerun_use(tracker, func, call, in_place)
        tokens = tuple(t for t in rows.tokens if all(d in open_dims for d in t.dims))
        own = Rows(rows.example, tokens, rows.live, rows.guesses, rows.fault)
        copy, own = _expanded(tracker, call, tensor, tag, own, shape, like[0] if like else tensor)
        copies.append((tensor, copy))
        rows = Rows(own.example, rows.tokens, own.live, own.guesses, own.fault)
    args, kwargs = replaced(
        (call.args, call.kwargs), lambda t: next((c for w, c in copies if w is t), t)
    )
    if in_place and tracker.weight_of(call.input) is not None:
        out = call.input.copy_(functional(func, True, args, kwargs))
    else:
        out = func(*args, **kwargs)
    out = call.input if in_place else out
    for result in tensors_in((out,), {}):
        tracker.retag(result, rows, in_place)
    return (out,)


def _expanded(
    tracker: Tracker,
    call: Call,
    tensor: Tensor,
    tag: Weight,
    rows: Rows,
    shape: list[int],
    like: Tensor,
) -> tuple[Tensor, Rows]:
    first, touched = origin(tag), silenced(tracker, [tag])
    views = [(p, view_of(tensor, tag, p)) for p in tracker.plan.patterns(touched)]
    rows = tracker.admit(rows, shape, first, views[0][1].shares, call.name)
    dims = [d for track in (rows.example, *rows.tokens) if track is not None for d in track.dims]
    padded = [1] * (len(shape) - tensor.ndim) + list(tensor.shape)
    wide = [shape[d] if d in dims else n for d, n in enumerate(padded)]
    results = []
    for pattern, view in views:
        copy = view.value
        if tensor.ndim == 0 and copy.is_floating_point():  # a scalar does not promote the result
            copy = copy.to(like.device, like.dtype)
        copy = copy.expand(wide)
        if view.targets:
            site = SpreadSite(call.name, rows, tuple(tensor.shape), view.shares)
            copy = tracker.side(site, (), (copy,), view.targets)[0]
        results.append((pattern, copy))
    flags = silence.flags_of(tracker.plan, rows, wide, first, call.name, copy.device)
    return silence.chosen(results, touched, flags), rows
