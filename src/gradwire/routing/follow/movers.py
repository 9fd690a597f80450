"""Ops that pick or move entries along an axis. Owners follow by running the op on a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import CONTRACTED, Each, Link, Rule
from gradwire.routing.follow.rows import RowsOf, tensors_in
from gradwire.routing.follow.shapes import axes
from gradwire.routing.follow.tracks import NOBODY, Track, from_grid, to_grid, together


def _again(call: Call, grid: Tensor) -> Any:
    """Run the op with a grid in place of its first argument."""
    kwargs = {k: v for k, v in call.kwargs.items() if k not in ("input", "tensor", "out")}
    for other in tensors_in(call.args[1:], kwargs):
        grid = together(grid, other)[0]
    if call.name == "split":  # the function and the method name the sizes differently
        sizes = call.get(1, "split_size", kwargs.get("split_size_or_sections"))
        return grid.split(sizes, call.get(2, "dim", 0))
    return getattr(grid, call.name)(*call.args[1:], **kwargs)


def _mover(touched_by: Callable[[Call], Any], several: bool = False) -> Rule:
    """Make the rule of an op that touches some axes (`None`: all) and may have several results."""

    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link] | Each:
        x, named = call.input, touched_by(call)
        touched = list(range(x.ndim)) if named is None else axes(named, x.ndim)
        grids: dict[tuple[int, tuple[int, ...]], Any] = {}

        def link(index: int | None) -> Link:
            def move(track: Track) -> Track | None:
                if not any(d in touched for d in track.dims):
                    drops = out.ndim < x.ndim
                    return track.at(
                        tuple(d - 1 if drops and d > touched[0] else d for d in track.dims)
                    )
                key = (track.seq, track.dims)
                if key not in grids:
                    grids[key] = _again(call, to_grid(track, x.shape, touched))
                return from_grid(track.seq, grids[key] if index is None else grids[key][index])

            return x, move

        return Each(lambda index: [link(index)]) if several else [link(None)]

    return rule


def _dim_at(position: int, default: int | None = None, keyword: str = "dim") -> Any:
    return lambda call: call.get(position, keyword, default)


def _pad(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, amounts = call.input, list(call.get(1, "pad"))
    touched = [x.ndim - 1 - i // 2 for i, n in enumerate(amounts) if n != 0]
    if call.name == "pad" and call.get(2, "mode", "constant") != "constant":
        return [(x, tuple(CONTRACTED if d in touched else d for d in range(x.ndim)))]

    def move(track: Track) -> Track | None:
        if not any(d in touched for d in track.dims):
            return track
        own = [n if x.ndim - 1 - i // 2 in track.dims else 0 for i, n in enumerate(amounts)]
        return from_grid(track.seq, torch.constant_pad_nd(to_grid(track, x.shape), own, NOBODY))

    return [(x, move)]


def _repeat_interleave(call: Call, out: Any, rows_of: RowsOf) -> list[Link] | Each:
    x, times, dim = call.input, call.get(1, "repeats"), call.get(2, "dim")
    if times is None:
        return []
    links = _mover(_dim_at(2))(call, out, rows_of)
    assert isinstance(links, list)
    general = links[0][1]

    def move(track: Track) -> Track | None:
        if isinstance(times, int) and times and dim is not None and track.dims == (dim % x.ndim,):
            return Track(track.seq, track.dims, track.inner * times, track.size, track.ids)
        assert callable(general)
        return general(track)

    return [(x, move)]


def _masked_scatter(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, mask, source = call.input, call.get(1, "mask"), call.get(2, "source")

    def keep(track: Track) -> Track | None:
        grid, where = together(to_grid(track, x.shape), mask)
        return from_grid(track.seq, torch.where(where, NOBODY, grid).expand(out.shape))

    def place(track: Track) -> Track | None:
        grid, where = together(to_grid(track, source.shape, range(source.ndim)), mask)
        return from_grid(track.seq, grid.new_full(out.shape, NOBODY).masked_scatter(where, grid))

    if rows_of(source) is None:
        return [(x, tuple(range(out.ndim - x.ndim, out.ndim)))]
    return [(x, keep), (source, place)]


def _flipped(call: Call) -> Sequence[int]:
    return call.rest("dims")


SPLITTING = ("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_chunk", "unsafe_split")
RULES: dict[str, Rule] = {
    **dict.fromkeys(SPLITTING, _mover(_dim_at(2, 0), several=True)),
    **dict.fromkeys(["narrow", "select", "index_select"], _mover(_dim_at(1))),
    **dict.fromkeys(["masked_select", "take", "diagonal", "rot90"], _mover(lambda call: None)),
    "vsplit": _mover(lambda call: 0, several=True),
    "hsplit": _mover(lambda call: min(1, call.input.ndim - 1), several=True),
    "unbind": _mover(_dim_at(1, 0), several=True),
    "unfold": _mover(_dim_at(1, keyword="dimension")),
    "flip": _mover(_flipped),
    "flipud": _mover(lambda call: 0),
    "fliplr": _mover(lambda call: 1),
    "roll": _mover(lambda call: None if call.get(2, "dims", ()) == () else call.get(2, "dims")),
    "repeat_interleave": _repeat_interleave,
    "pad": _pad,
    "constant_pad_nd": _pad,
    "masked_scatter": _masked_scatter,
}
