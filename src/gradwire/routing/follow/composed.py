"""Less common ops, each of which acts like a common one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import CONTRACTED, Link, Rule, aligned
from gradwire.routing.follow.rows import RowsOf, tensors_in
from gradwire.routing.follow.tracks import EXAMPLES, NOBODY, Track, from_grid, to_grid


def _batched(count: int) -> Rule:
    """Make the rule of an op on each operand's last axes, which keeps the leading ones."""

    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
        tensors = tensors_in(call.args, call.kwargs)
        lead = max(t.ndim for t in tensors) - count
        if any(t.ndim < count for t in tensors) or call.kwargs.keys() & {"dim", "dim1", "dim2"}:
            return [(t, None) for t in tensors]
        # `solve` takes an operand that is one axis short for a batch of vectors, if it can be one.
        if len(tensors) == count == 2 and tensors[1].shape == tensors[0].shape[:-1]:
            return [
                (tensors[0], (*range(lead), CONTRACTED, CONTRACTED)),
                (tensors[1], (*range(lead), CONTRACTED)),
            ]
        return [(t, (*range(lead + count - t.ndim, lead), *[CONTRACTED] * count)) for t in tensors]

    return rule


def _solve(call: Call, out: Any, rows_of: RowsOf) -> Any:
    links: Any = _batched(2)(call, out, rows_of)
    right, fates = links[-1]
    if fates and fates[-2:] == (CONTRACTED, CONTRACTED) and call.kwargs.get("left", True):
        links[-1] = (right, (*fates[:-1], out.ndim - 1))  # each column is solved on its own
    return links


def _by_default(positions: int, rule: Rule) -> Rule:
    """Restrict a rule to calls that leave the axes, which come after `positions`, as they are."""

    def checked(call: Call, out: Any, rows_of: RowsOf) -> Any:
        if len(call.args) > positions:
            return [(t, None) for t in tensors_in(call.args, call.kwargs)]
        return rule(call, out, rows_of)

    return checked


def _signal(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, *others = tensors_in(call.args, call.kwargs)
    kept = x.ndim - (1 if call.name == "stft" else 2)
    return [
        (x, tuple(d if d < kept else CONTRACTED for d in range(x.ndim))),
        *((t, None) for t in others),
    ]


def _sparse_product(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return [(call.args[0], (0, CONTRACTED)), (call.args[1], (CONTRACTED, 1))]


def _pad_sequence(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    axis = 0 if call.get(1, "batch_first", False) else 1

    def link(piece: Tensor, number: int) -> Link:
        def move(track: Track) -> Track | None:
            if track.dims:  # token positions, or examples along the axis that gets padded
                return None
            owner = to_grid(track, [1])
            grid = owner.new_full((out.shape[axis],), NOBODY).index_copy(
                0, torch.tensor([number]).to(owner), owner
            )
            shape = [-1 if d == axis else 1 for d in range(out.ndim)]
            return from_grid(track.seq, grid.view(shape)) if track.seq == EXAMPLES else None

        return piece, move

    return [link(piece, n) for n, piece in enumerate(call.get(0, "sequences"))]


def _same_rank(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    tensors = tensors_in(call.args, call.kwargs)
    plain = len(tensors) == 1 and tensors[0].ndim == out.ndim
    return [aligned(t, out.ndim) if plain else (t, None) for t in tensors]


_MATRIX = """
    cholesky det inverse linalg_cholesky linalg_cholesky_ex linalg_det linalg_eigh linalg_inv
    linalg_matrix_exp linalg_pinv linalg_qr linalg_slogdet linalg_solve linalg_solve_triangular
    linalg_svd logdet matrix_exp
"""
MATRIX = frozenset(_MATRIX.split())
"""Ops on whole matrices, for which a matrix of zeros may be an error."""

RULES: dict[str, Rule] = {
    **dict.fromkeys(MATRIX, _batched(2)),
    **dict.fromkeys(["linalg_solve", "linalg_solve_triangular"], _solve),
    **dict.fromkeys(["multinomial", "pairwise_distance"], _batched(1)),
    **dict.fromkeys(["diag_embed", "linalg_cross"], _by_default(2, _batched(1))),
    **dict.fromkeys(["stft", "istft"], _signal),
    **dict.fromkeys(["atleast_1d", "atleast_2d", "atleast_3d"], _same_rank),
    "linalg_matrix_norm": _by_default(2, _batched(2)),
    "pad_sequence": _pad_sequence,
    "_sparse_mm": _sparse_product,
}
