"""Fused recurrences, their cells, and packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import CONTRACTED, Each, Link, Rule, blended
from gradwire.routing.follow.rows import RowsOf, tensors_in
from gradwire.routing.follow.tracks import (
    EXAMPLES,
    NOBODY,
    Track,
    agree_along,
    from_grid,
    to_grid,
    together,
)

FUSED = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def present(batch_sizes: Tensor) -> Tensor:
    """Return which cells of the padded `(time, batch)` layout a packed sequence holds."""
    return torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]


def _padded(track: Track, data: Tensor, batch_sizes: Tensor) -> Tensor | None:
    """Return a packed tensor's owners as `(time, batch)`."""
    if any(track.dims):
        return None
    owners, cells = together(to_grid(track, data.shape, [0]).reshape(-1), present(batch_sizes))
    return owners.new_full(cells.shape, NOBODY).masked_scatter(cells, owners)


def _pack(call: Call, out: Any, rows_of: RowsOf) -> Each:
    x, lengths, batch_first = call.input, call.get(1, "lengths"), call.get(2, "batch_first")

    def move(track: Track) -> Track | None:
        if any(d > 1 for d in track.dims):
            return None
        grid = to_grid(track, x.shape, [0, 1])
        return from_grid(track.seq, getattr(torch, call.name)(grid, lengths, batch_first)[0])

    return Each(lambda index: [] if index else [(x, move)])


def _unpack(call: Call, out: Any, rows_of: RowsOf) -> Each:
    data, batch_sizes, batch_first = call.args[:3]

    def move(track: Track) -> Track | None:
        grid = _padded(track, data, batch_sizes)
        if grid is None:
            return None
        # Padding belongs to its column's example and its row's position.
        if track.seq == EXAMPLES:
            grid = agree_along(grid, [0])
        else:
            extra = out.shape[1 if batch_first else 0] - len(grid)
            grid = torch.constant_pad_nd(agree_along(grid, [1]), [0, 0, 0, extra], NOBODY)
        grid = grid.t() if batch_first else grid
        return from_grid(track.seq, grid.reshape([*grid.shape, *[1] * (out.ndim - 2)]))

    return Each(lambda index: [] if index else [(data, move)])


def _fused(call: Call, out: Any, rows_of: RowsOf) -> Each:
    x, second = call.args[:2]
    packed = isinstance(second, Tensor) and not second.is_floating_point()
    states = tensors_in((call.args[2 if packed else 1],), {})
    weights: list[Link] = [(w, None) for w in call.args[3 if packed else 2]]
    batch = 0 if not packed and call.get(8, "batch_first") else 1

    def final(track: Track) -> Track | None:
        grid = _padded(track, x, second) if track.seq == EXAMPLES else None
        return None if grid is None else from_grid(track.seq, agree_along(grid, [0])[..., None])

    def each_step(track: Track) -> Track | None:
        return track if track.seq != EXAMPLES or final(track) is not None else None

    def spread(track: Track) -> Track | None:
        if track.seq != EXAMPLES or any(d != 1 for d in track.dims):
            return None
        columns = to_grid(track, states[0].shape, [1]).reshape(1, -1)
        columns, cells = together(columns, present(second))
        return from_grid(track.seq, columns.expand(cells.shape)[cells][:, None])

    def links(index: int) -> list[Link]:
        x_move: Any = (CONTRACTED, 1, CONTRACTED) if batch else (1, CONTRACTED, CONTRACTED)
        state_move: Any = (CONTRACTED, 1, CONTRACTED)
        if packed:
            x_move, state_move = (each_step, spread) if index == 0 else (final, state_move)
        elif index == 0:
            x_move = (blended(0), 1, CONTRACTED) if batch else (0, blended(1), CONTRACTED)
            state_move = (CONTRACTED, batch, CONTRACTED)
        return [(x, x_move), *((state, state_move) for state in states), *weights]

    return Each(links)


def _cell(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, states = call.args[0], tensors_in((call.args[1],), {})
    weights: list[Link] = [(w, None) for w in tensors_in(call.args[2:], call.kwargs)]

    def examples_only(track: Track) -> Track | None:  # the step's position is its input's
        return track if track.seq == EXAMPLES and not any(track.dims) else None

    return [(x, (0, CONTRACTED)), *((state, examples_only) for state in states), *weights]


RULES: dict[str, Rule] = {
    **dict.fromkeys(FUSED, _fused),
    **dict.fromkeys([f"{name}_cell" for name in FUSED], _cell),
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
}
