"""Ops on a batch of matrices, vectors or signals, which keep the leading axes apart."""

from typing import Any

import torch
from torch import Tensor

from gradwire.core.containers import op_tensors
from gradwire.kernels import Call
from gradwire.tracking.op_rules.spec import (
    CONTRACTED,
    Kind,
    Link,
    OpSpec,
    Rule,
    aligned,
    always,
    each,
    unknown,
)
from gradwire.tracking.owner_map import EXAMPLES, NOBODY, OwnerMap, from_grid, to_grid
from gradwire.tracking.tags import TagOf


def _batched(count: int) -> Rule:
    """Make the rule of an op on each operand's last axes, which keeps the leading ones."""

    def rule(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
        tensors = op_tensors(call.args, call.kwargs)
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


def _solve(call: Call, out: Any, tag_of: TagOf) -> Any:
    links: Any = _batched(2)(call, out, tag_of)
    right, move = links[-1]
    if move and move[-2:] == (CONTRACTED, CONTRACTED) and call.kwargs.get("left", True):
        links[-1] = (right, (*move[:-1], out.ndim - 1))  # each column is solved on its own
    return links


def _with_default_axes(positions: int, rule: Rule) -> Rule:
    """Apply a rule only to calls with at most `positions` arguments. Later ones choose axes."""

    def checked(call: Call, out: Any, tag_of: TagOf) -> Any:
        if len(call.args) > positions:
            return unknown(call, out, tag_of)
        return rule(call, out, tag_of)

    return checked


def _signal(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
    x, *others = op_tensors(call.args, call.kwargs)
    kept = x.ndim - (1 if call.name == "stft" else 2)
    return [
        (x, tuple(d if d < kept else CONTRACTED for d in range(x.ndim))),
        *((t, None) for t in others),
    ]


def _sparse_product(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
    return [(call.args[0], (0, CONTRACTED)), (call.args[1], (CONTRACTED, 1))]


def _pad_sequence(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
    axis = 0 if call.get(1, "batch_first", False) else 1

    def link(piece: Tensor, number: int) -> Link:
        def move(owner_map: OwnerMap) -> OwnerMap | None:
            if owner_map.dims:  # token positions, or examples along the axis that gets padded
                return None
            owner = to_grid(owner_map, [1])
            grid = owner.new_full((out.shape[axis],), NOBODY).index_copy(
                0, torch.tensor([number]).to(owner), owner
            )
            shape = [-1 if d == axis else 1 for d in range(out.ndim)]
            return (
                from_grid(owner_map.sequence, grid.view(shape))
                if owner_map.sequence == EXAMPLES
                else None
            )

        return piece, move

    return [link(piece, n) for n, piece in enumerate(call.get(0, "sequences"))]


def _same_rank(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
    tensors = op_tensors(call.args, call.kwargs)
    plain = len(tensors) == 1 and tensors[0].ndim == out.ndim
    return [aligned(t, out.ndim) if plain else (t, None) for t in tensors]


_MATRIX = """
    cholesky det inverse linalg_cholesky linalg_cholesky_ex linalg_det linalg_eigh linalg_inv
    linalg_matrix_exp linalg_pinv linalg_qr linalg_slogdet linalg_svd logdet matrix_exp
"""

OPS = {
    **each(_MATRIX, OpSpec(_batched(2), Kind.MATRIX)),
    **each("linalg_solve linalg_solve_triangular", OpSpec(_solve, Kind.MATRIX)),
    **each("diag_embed linalg_cross", OpSpec(_with_default_axes(2, _batched(1)))),
    **each("stft istft", OpSpec(_signal)),
    **each("atleast_1d atleast_2d atleast_3d", OpSpec(_same_rank)),
    "multinomial": OpSpec(_batched(1), is_random=always),
    "pairwise_distance": OpSpec(_batched(1)),
    "linalg_matrix_norm": OpSpec(_with_default_axes(2, _batched(2))),
    "pad_sequence": OpSpec(_pad_sequence),
    "_sparse_mm": OpSpec(_sparse_product),
}
