"""Reading and writing by index: `x[i]`, `x[i] = y`, gathers and scatters."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import CONTRACTED, Link, Rule, aligned
from gradwire.routing.follow.rows import RowsOf
from gradwire.routing.follow.tracks import (
    EXAMPLES,
    NOBODY,
    SEVERAL,
    Track,
    from_grid,
    to_grid,
    together,
)

_ALL = slice(None)
_PLAIN = (Tensor, slice, int, type(None))


class _Index(NamedTuple):
    """An index with an item for each axis, and `None` for new ones."""

    items: list[Any]
    axis: list[int]  # for each item, the axis it indexes, or -1
    lands: list[int]  # for each axis, the axis of the result that its slice becomes, or CONTRACTED
    whole: list[bool]  # for each axis, whether it is taken in full
    block: int  # where the axes of the index tensors end in the result
    ndim: int  # of the result

    def on(self, grid: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the grid and the index on one device, for a grid that is short on some axes."""
        for item in self.items:
            grid = together(grid, item)[0] if isinstance(item, Tensor) else grid
        pairs = zip(self.items, self.axis, strict=True)
        return grid, tuple(_short(i) if a >= 0 and grid.shape[a] == 1 else i for i, a in pairs)

    def looked_up(self) -> list[int]:
        """Return the axes that tensors index."""
        return [a for i, a in zip(self.items, self.axis, strict=True) if isinstance(i, Tensor)]


def _short(item: Any) -> Any:
    return _ALL if isinstance(item, slice) else item if isinstance(item, Tensor) else 0


def _parse(index: Any, x: Tensor) -> _Index | None:
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, bool):
            return None
        if not isinstance(item, _PLAIN) and item is not Ellipsis and hasattr(item, "__len__"):
            if isinstance(index, list) and any(not isinstance(i, int) for i in index):
                return None  # an old spelling of a tuple
            item = torch.as_tensor(item, device="cpu", dtype=None if len(item) else torch.long)
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            if item.ndim == 0:
                return None
            items.extend(item.nonzero().unbind(1))
        else:
            items.append(item)
    used = sum(1 for i in items if i is not None and i is not Ellipsis)
    at = next((n for n, i in enumerate(items) if i is Ellipsis), len(items))
    items = [*items[:at], *[_ALL] * (x.ndim - used), *items[at + 1 :]]

    # Integers go first. Index tensors side by side keep their place; apart, they lead.
    kept = [i for i in items if i is None or isinstance(i, slice) or _is_array(i)]
    spots = [n for n, i in enumerate(kept) if _is_array(i)]
    width = max([0] + [kept[n].ndim for n in spots])
    start = spots[0] if spots and spots[-1] - spots[0] == len(spots) - 1 else 0
    axis: list[int] = []
    lands: list[int] = []
    whole: list[bool] = []
    sliced = 0
    for item in items:
        axis.append(-1 if item is None else len(lands))
        place = sliced if sliced < start else sliced + width
        sliced += 1 if item is None or isinstance(item, slice) else 0
        if item is not None:
            whole.append(isinstance(item, slice) and _is_whole(item, x.shape[len(lands)]))
            lands.append(place if isinstance(item, slice) else CONTRACTED)
    return _Index(items, axis, lands, whole, start + width, sliced + width)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim > 0


def _is_whole(item: slice, length: int) -> bool:
    if any(isinstance(part, Tensor) for part in (item.start, item.stop, item.step)):
        return False
    to_end = item.stop is None or item.stop >= length
    return (item.start is None or item.start == 0) and item.step in (None, 1) and bool(to_end)


def _read(x: Tensor, index: _Index | None, rows_of: RowsOf) -> list[Link]:
    if index is None:
        return [(x, None)]

    def move(track: Track) -> Track | None:
        if all(index.whole[d] for d in track.dims):
            return track.at(tuple(index.lands[d] for d in track.dims))
        grid, items = index.on(to_grid(track, x.shape, index.looked_up()))
        return from_grid(track.seq, grid[items])

    rows = rows_of(x)
    if rows is not None and not rows.hint():  # the index only chooses among the entries
        return [(x, move)]
    return [(x, move), *(aligned(i, index.block) for i in index.items if isinstance(i, Tensor))]


def _write(x: Tensor, index: _Index | None, value: Any, add: bool, rows_of: RowsOf) -> list[Link]:
    unchanged, rows = aligned(x, x.ndim), rows_of(value)
    if rows is None:
        return [unchanged]
    if index is None:
        return [(x, None), (value, None)]
    cut = [d for d in range(x.ndim) if not index.whole[d]]
    shift = index.ndim - value.ndim

    def home_of(track: Track) -> list[int]:
        return [index.lands.index(d + shift) for d in track.dims if d + shift in index.lands]

    def landed(track: Track) -> Track | None:
        """Return the value's track in `x`, if it lies along axes that are written in full."""
        home = home_of(track)
        whole = bool(home) and len(home) == len(track.dims) and all(index.whole[d] for d in home)
        return track.at(tuple(home)) if whole else None

    # Most writes give each example its own entries again, which needs no grid.
    old = rows_of(x)
    new = None if rows.example is None else landed(rows.example)
    usual = old is None or old.example is None or (new is not None and new.same(old.example))

    def clear(track: Track) -> Track | None:
        easy = usual or rows.hint() or track.seq != EXAMPLES
        if easy and cut and track.dims and all(index.whole[d] for d in track.dims):
            return track
        grid, items = index.on(to_grid(track, x.shape, cut))
        grid = grid.clone(memory_format=torch.contiguous_format)
        grid[items] = NOBODY
        return from_grid(track.seq, grid)

    def place(track: Track) -> Track | None:
        home, direct = home_of(track), landed(track)
        if direct is not None and (usual or track.seq != EXAMPLES):
            return direct
        shape = [n if d in cut or d in home else 1 for d, n in enumerate(x.shape)]
        owners = to_grid(track, value.shape)
        cells = torch.arange(math.prod(shape), device=owners.device).view(shape)
        cells, items = index.on(cells)
        owners = owners.reshape(owners.shape[max(0, -shift) :]).to(cells.device, non_blocking=True)
        hit, owners = (t.reshape(-1) for t in torch.broadcast_tensors(cells[items], owners))
        top = cells.new_full((cells.numel(),), NOBODY).scatter_reduce(0, hit, owners, "amax")
        clash = ((owners != top[hit]) & (owners != NOBODY)).long()
        shared = torch.zeros_like(top).scatter_add(0, hit, clash) > 0
        return from_grid(track.seq, torch.where(shared, SEVERAL, top).view(shape))

    return [unchanged if add else (x, clear), (value, place)]


def _along(x: Tensor, dim: int, index: Tensor) -> _Index | None:
    """Spell the index of a gather or scatter as that of `x[...]`."""
    if index.ndim != x.ndim or x.ndim == 0:
        return None
    items = []
    for d, n in enumerate(index.shape):
        shape = [n if other == d else 1 for other in range(x.ndim)]
        items.append(torch.arange(n, device=index.device).view(shape))
    items[dim] = index
    return _parse(tuple(items), x)


def _getitem(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return _read(call.input, _parse(call.args[1], call.input), rows_of)


def _gather(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, gather = call.input, call.name == "gather"
    dim = call.get(1 if gather else 2, "dim")
    index = call.get(2, "index") if gather else call.get(1, "indices")
    if dim is None or x.ndim == 0:
        return [(x, None)]
    rows = rows_of(x)
    if rows is None:
        return [aligned(index, out.ndim)]

    def move(track: Track) -> Track | None:
        if all(d != dim % x.ndim and x.shape[d] == out.shape[d] for d in track.dims):
            return track
        grid, at = together(to_grid(track, x.shape, [dim % x.ndim]), index)
        for d in range(x.ndim):
            if d != dim % x.ndim:
                at = at.narrow(d, 0, 1) if at.stride(d) == 0 and at.shape[d] else at
                grid = grid.narrow(d, 0, min(grid.shape[d], out.shape[d]))
        return from_grid(track.seq, torch.take_along_dim(grid, at, dim))

    return [(x, move), aligned(index, out.ndim)] if rows.hint() else [(x, move)]


def _setitem(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, put = call.input, call.name == "index_put"
    index = tuple(call.get(1, "indices")) if put else call.args[1]
    value = call.get(2, "values")
    parsed = None if rows_of(value) is None else _parse(index, x)
    return _write(x, parsed, value, call.get(3, "accumulate", False), rows_of)


def _index_write(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, source = call.input, call.get(3, "source")
    index = (*[_ALL] * (call.get(1, "dim") % max(x.ndim, 1)), call.get(2, "index").reshape(-1))
    return _write(x, _parse(index, x), source, call.name != "index_copy", rows_of)


def _scatter(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, dim, index = call.input, call.get(1, "dim"), call.get(2, "index")
    source = call.get(3, "src")
    rows = rows_of(source)
    if rows is None:  # as in one-hot codes: the index says whose the result is
        fate = tuple(CONTRACTED if d == dim % x.ndim else d for d in range(index.ndim))
        return [aligned(x, x.ndim), (index, fate)]
    if source.shape != index.shape:
        return [(x, None), (source, None)]
    add = call.name != "scatter" or "reduce" in call.kwargs
    kept, (_, place) = _write(x, _along(x, dim, index), source, add, rows_of)

    def beside(track: Track) -> bool:
        return bool(track.dims) and all(
            d != dim % x.ndim and x.shape[d] == index.shape[d] for d in track.dims
        )

    def shortcut(move: Any) -> Any:
        return (lambda track: track if beside(track) else move(track)) if callable(move) else move

    return [(x, shortcut(kept[1])), (source, shortcut(place))]


RULES: dict[str, Rule] = {
    "getitem": _getitem,
    "setitem": _setitem,
    "index_put": _setitem,
    **dict.fromkeys(["gather", "take_along_dim"], _gather),
    **dict.fromkeys(["index_add", "index_copy", "index_reduce", "index_fill"], _index_write),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _scatter),
}
