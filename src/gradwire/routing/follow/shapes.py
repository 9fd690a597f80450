"""Ops that rearrange a tensor's axes, or join tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import CONTRACTED, Link, Rule
from gradwire.routing.follow.rows import RowsOf
from gradwire.routing.follow.tracks import (
    EXAMPLES,
    NOBODY,
    Track,
    from_grid,
    on_host,
    reshaped,
    to_grid,
)


def _reshape(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x = call.input
    if x.dtype != out.dtype:  # `view(dtype)` reads the last axis anew
        return [(x, tuple(range(x.ndim)))]
    return [(x, lambda track: reshaped(track, x.shape, out.shape))]


def _ordered(x: Tensor, order: list[int]) -> list[Link]:
    return [(x, tuple(order.index(d) for d in range(x.ndim)))]


def _permute(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return _ordered(call.input, [d % out.ndim for d in call.rest("dims")])


def _transpose(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    order = list(range(out.ndim))
    if call.name in ("t", "T", "H"):
        order.reverse()
    elif order:
        first = call.get(1, "dim0", call.kwargs.get("axis0", -2))
        second = call.get(2, "dim1", call.kwargs.get("axis1", -1))
        order[first], order[second] = order[second], order[first]
    return _ordered(call.input, order)


def axes(dims: Any, ndim: int) -> list[int]:
    """Return one axis or a sequence of them as a list of non-negative axes."""
    return [d % max(ndim, 1) for d in (dims if isinstance(dims, (tuple, list)) else [dims])]


def _movedim(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    sources = axes(call.get(1, "source"), out.ndim)
    targets = axes(call.get(2, "destination"), out.ndim)
    order = [d for d in range(out.ndim) if d not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return _ordered(call.input, order)


def _tile(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x = call.input
    extra = out.ndim - x.ndim

    def move(track: Track) -> Track | None:
        if all(x.shape[d] == out.shape[d + extra] for d in track.dims[1:]):
            return track.at(tuple(d + extra for d in track.dims))  # owners already repeat
        times = [out.shape[d + extra] // n if d in track.dims else 1 for d, n in enumerate(x.shape)]
        return from_grid(track.seq, to_grid(track, x.shape).repeat([1] * extra + times))

    return [(x, move)]


def _as_real(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x = call.input
    return [(x, tuple(d if d < out.ndim else CONTRACTED for d in range(x.ndim)))]


def _identical(tracks: list[Track]) -> bool:
    first = tracks[0]
    if first.dims or first.ids is None or not on_host(first.ids):
        return all(first.same(t) for t in tracks)
    return all(not t.dims and t.ids is not None and torch.equal(t.ids, first.ids) for t in tracks)


def _cat(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    pieces = list(call.get(0, "tensors"))
    stacked = call.name == "stack"
    dim = _SIDES.get(call.name, call.get(1, "dim", 0))
    dim = 0 if call.name == "hstack" and out.ndim == 1 else dim
    dim %= out.ndim
    pieces = [p for p in pieces if stacked or p.numel() or p.ndim == out.ndim]
    if not stacked and any(p.ndim != out.ndim for p in pieces):
        return [(p, None) for p in pieces]
    tags = [rows_of(p) for p in pieces]
    examples = [t.example for t in tags if t is not None and t.example is not None]
    uniform = bool(examples) and _identical(examples)
    every = len(examples) == len(pieces)

    def link(piece: Tensor, start: int) -> Link:
        shape = [*piece.shape[:dim], 1, *piece.shape[dim:]] if stacked else list(piece.shape)

        def move(track: Track) -> Track | None:
            track = track.at(tuple(d + 1 if stacked and d >= dim else d for d in track.dims))
            alike = uniform and track.seq == EXAMPLES
            if dim in track.dims:
                if alike and every and dim == track.dims[0]:
                    return track
            elif alike or (track.dims and track.ids is None and track.seq != EXAMPLES):
                return track
            grid = to_grid(track, shape, [dim])
            after = out.shape[dim] - start - shape[dim]
            padding = [0, 0] * (out.ndim - 1 - dim) + [start, after]
            return from_grid(track.seq, torch.constant_pad_nd(grid, padding, NOBODY))

        return piece, move

    links, start = [], 0
    for piece in pieces:
        links.append(link(piece, start))
        start += 1 if stacked else piece.shape[dim]
    return links


_SIDES = {"vstack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}
RESHAPING = frozenset(
    ["view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"]
) | {"unsqueeze", "_unsafe_view"}
RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_")
_SWAPPING = ["transpose", "swapaxes", "swapdims", "t", "T", "mT", "H", "mH", "adjoint"]
RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPING, _reshape),
    **dict.fromkeys(_SWAPPING, _transpose),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack", *_SIDES], _cat),
    "permute": _permute,
    "movedim": _movedim,
    "moveaxis": _movedim,
    "repeat": _tile,
    "tile": _tile,
    "view_as_real": _as_real,
    "view_as_complex": _as_real,
}
