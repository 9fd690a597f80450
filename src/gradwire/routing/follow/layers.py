"""Convolutions, pooling, norms and look-ups: ops with fixed roles for their axes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradwire.ops import Call, parse
from gradwire.ops.norms import RUNNING, ChannelNorm
from gradwire.routing.follow.links import CONTRACTED, Link, Rule, blended
from gradwire.routing.follow.rows import RowsOf, tensors_in
from gradwire.routing.follow.tracks import Track


def _only(x: Tensor, fates: tuple[int, ...], call: Call) -> list[Link]:
    """Link the input. Examples in any other operand cannot be followed."""
    return [(x, fates), *((t, None) for t in tensors_in(call.args, call.kwargs) if t is not x)]


def _keeping(x: Tensor, leading: int) -> tuple[int, ...]:
    return tuple(d if d < leading else blended(d) for d in range(x.ndim))


def _conv(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x = call.input
    channels = x.ndim - 1 - int(call.name[-2])
    fates = _keeping(x, channels)
    links = _only(x, (*fates[:channels], CONTRACTED, *fates[channels + 1 :]), call)
    rows, weight, groups = rows_of(x), call.get(1, "weight"), call.get(6, "groups", 1)

    def by_group(tensor: Tensor, axis: int) -> Link:
        def move(track: Track) -> Track | None:
            one_each = track.size == groups and tensor.shape[axis] == groups * track.inner
            if track.dims != (axis,) or not one_each:
                return None
            return track._replace(dims=(channels,), inner=out.shape[channels] // groups)

        return tensor, move

    # Weights for each example, as in StyleGAN2: the batch is folded into groups of channels.
    if rows is not None and rows.example is not None and rows.example.dims == (channels,):
        return [
            by_group(x, channels),
            by_group(weight, 0),
            *(k for k in links[1:] if k[0] is not weight),
        ]
    return links


def _spatial(rank: int | None) -> Rule:
    """Make the rule of an op over the last `rank` axes, or all after batch and channels."""

    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
        x = call.input
        return [(x, _keeping(x, 2 if rank is None else x.ndim - rank))]

    return rule


def _per_image(rank: int) -> Rule:
    """Make the rule of an op that keeps only what comes before an image's `rank` axes."""

    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
        kept = max(call.input.ndim - rank, 0) if rank else 1
        return [
            (t, tuple(d if d < kept else CONTRACTED for d in range(t.ndim)))
            for t in tensors_in(call.args, call.kwargs)
        ]

    return rule


def _norm(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x, layer = call.input, parse(call.name, call.args, call.kwargs)
    if layer is None:
        return [(x, None)]
    kernel = layer.kernel
    if not isinstance(kernel, ChannelNorm):
        return _only(x, _keeping(x, kernel.row_dims(x.ndim)), call)
    if not kernel.fresh:
        return _only(x, tuple(range(x.ndim)), call)
    fates = _keeping(x, 1 if kernel.kind == "group" else 2)
    return _only(x, (blended(0), *fates[1:]) if kernel.kind == "batch" else fates, call)


def _lookup(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    x = call.get(1, "indices") if call.name == "embedding" else call.input
    return _only(x, tuple(range(x.ndim)), call)


def _bag(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    tensors = [t for t in (call.input, call.get(8, "per_sample_weights")) if t is not None]
    links: list[Link] = [(t, (0, CONTRACTED) if t.ndim == 2 else None) for t in tensors]
    return [*links, (call.get(1, "weight"), None)]


def _prelu(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    return _only(call.input, tuple(range(out.ndim)), call)


def _pools(rank: int) -> list[str]:
    kinds = ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", "lp_pool")
    return [f"{kind}{rank}d{tail}" for kind in kinds for tail in ("", "_with_indices")]


RULES: dict[str, Rule] = {
    **{f"conv{kind}{rank}d": _conv for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{name: _spatial(rank) for rank in (1, 2, 3) for name in _pools(rank)},
    **{f"max_unpool{rank}d": _spatial(rank) for rank in (1, 2, 3)},
    **dict.fromkeys(["layer_norm", "rms_norm", "group_norm", *RUNNING], _norm),
    **dict.fromkeys(["F.embedding", "embedding", "one_hot"], _lookup),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle", "F.unfold"], _per_image(3)),
    **dict.fromkeys(["grid_sample", "affine_grid", "channel_shuffle"], _per_image(0)),
    "fold": _per_image(2),
    "interpolate": _spatial(None),
    "F.embedding_bag": _bag,
    "prelu": _prelu,
}
