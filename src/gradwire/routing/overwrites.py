"""Keep the tags of a tensor's aliases true when other examples are written into it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.core.private.attributes import set_on_aliases
from gradwire.core.private.dispatch import base_of
from gradwire.routing.follow.rows import CONSTANT, UNKNOWN, Fault, Rows
from gradwire.routing.follow.tracks import EXAMPLES, NOBODY, from_grid, to_grid, together

if TYPE_CHECKING:
    from gradwire.routing.follower import Follower

_CAUSE = "an in-place write to another view of the same tensor"


def _lost(live: bool) -> Rows:
    return Rows(None, (), live, (), Fault(UNKNOWN, _CAUSE, live))


def _unchanged(old: Rows | None, new: Rows | None) -> bool:
    if old is None or new is None:
        return new is None
    if old.example is None or new.example is None:
        return old.example is new.example
    return old.example.same(new.example) and (old.fault is None) == (new.fault is None)


def prepare(tracker: "Follower", tensor: Tensor) -> None:
    """Call before an op writes to `tensor`. Afterwards a constant's graph would belie it."""
    for written in (tensor, base_of(tensor)):
        if written is not None and tracker.tag_of(written) is None:
            tracker.tag(written, CONSTANT)


def note(tracker: "Follower", tensor: Tensor, rows: Rows | None) -> None:
    """Call before `tensor`, which an op has written to, gets the tag `rows`."""
    old, base = tracker.rows_of(tensor), base_of(tensor)
    if rows is None or (rows.hint() and old is None and base is None):
        return
    if _unchanged(old, rows):
        outer = None if base is None else tracker.rows_of(base)
        if base is not None and outer is not None and rows.live and not outer.live:
            tracker.tag(base, outer.alive(True))
        return
    if torch.compiler.is_dynamo_compiling():
        set_on_aliases(tensor, tracker.key, _lost(True))
        return
    if base is not None and tracker.weight_of(base) is None:
        tracker.tag(base, _written(tracker.rows_of(base), base, tensor, rows))
    # Views of the base that were made before now, this one aside, have stale tags.
    root = tensor if base is None else base
    for view, tag in tracker.survivors():
        if isinstance(tag, Rows) and view is not tensor and base_of(view) is root:
            tracker.tag(view, _lost(tag.live or rows.live))


def _written(outer: Rows | None, base: Tensor, view: Tensor, rows: Rows) -> Rows | None:
    """Return the base's tag after the write."""
    live = rows.live or (outer is not None and outer.live)
    dense = torch.empty_like(base, device="meta").stride() == base.stride()
    if rows.example is None or not dense or (outer is not None and outer.example is None):
        return None if rows.hint() and outer is None else _lost(live)
    owners = to_grid(rows.example, view.shape)
    grid = (
        owners.new_full((), NOBODY)
        if outer is None or outer.example is None
        else to_grid(outer.example, base.shape)
    )
    grid, owners = together(grid, owners)
    grid = grid.new_empty_strided(base.shape, base.stride()).copy_(grid)
    grid.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset()).copy_(
        owners
    )
    fault = rows.fault or (None if outer is None else outer.fault)
    return Rows(from_grid(EXAMPLES, grid), (), live, rows.guesses, fault)
