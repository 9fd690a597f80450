"""Ops that combine entries along axes named in their arguments, and losses."""

from typing import Any

from torch import Tensor

from gradwire.ops import Call
from gradwire.routing.follow.links import SUMMED, Each, Link, Rule, blended
from gradwire.routing.follow.pointwise import broadcasting
from gradwire.routing.follow.rows import RowsOf, tensors_in
from gradwire.routing.follow.shapes import axes


def _without(ndim: int, gone: list[int], keep: bool) -> tuple[int, ...]:
    """Return the fate of each axis when `gone` are summed."""
    return tuple(
        SUMMED if d in gone else d if keep else d - sum(1 for g in gone if g < d)
        for d in range(ndim)
    )


def _reduction(position: int, default: Any = None, operands: int = 1) -> Rule:
    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
        tensors = tensors_in(call.args, call.kwargs)
        if call.name in ("max", "min") and len(tensors) == 2:
            return broadcasting(call, out, rows_of)
        tensors = tensors[:operands]
        ndim, dims = max(t.ndim for t in tensors), call.get(position, "dim", default)
        everything = dims is None or isinstance(dims, bool) or dims == () or dims == []
        gone = list(range(ndim)) if everything else axes(dims, ndim)
        fates = _without(ndim, gone, out.ndim == ndim)
        return [(t, fates[ndim - t.ndim :]) for t in tensors]

    return rule


def _quantile(call: Call, out: Any, rows_of: RowsOf) -> list[Link] | Each:
    several = isinstance(call.get(1, "q"), Tensor)  # which may add an axis in front
    return [(call.input, None)] if several else _reduction(2)(call, out, rows_of)


def _scan(position: int, default: Any = None, keyword: str = "dim") -> Rule:
    def rule(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
        x, dims = call.input, call.get(position, keyword, default)
        if dims is None and "softm" in call.name:  # PyTorch's old choice of an axis
            dims = 0 if x.ndim in (0, 1, 3) else 1
        if out.ndim != x.ndim or len(tensors_in(call.args, call.kwargs)) > 1:
            return [(t, None) for t in tensors_in(call.args, call.kwargs)]
        over = list(range(x.ndim)) if dims is None else axes(dims, x.ndim)
        return [(x, tuple(blended(d) if d in over else d for d in range(x.ndim)))]

    return rule


def _loss(call: Call, out: Any, rows_of: RowsOf) -> list[Link]:
    """A loss of scores and targets, which sums over classes or features if it has those."""
    scores, *others = tensors_in(call.args, call.kwargs)
    links: list[Link] = []
    for t in (scores, *others):
        classes = 1 if call.name in _OVER_CLASSES and t.ndim > 1 else t.ndim - 1
        if out.ndim == 0:
            links.append((t, (SUMMED,) * t.ndim))
        elif t.ndim <= out.ndim:
            links.append((t, tuple(range(out.ndim - t.ndim, out.ndim))))
        else:
            links.append(
                (t, _without(t.ndim, [classes], False) if t.ndim == out.ndim + 1 else None)
            )
    return links


_OVER_CLASSES = ("cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd")
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_REDUCING = """
    all amax amin aminmax any argmax argmin count_nonzero logsumexp max mean median min mode nanmean
    nanmedian nansum prod special_logsumexp std std_mean sum var var_mean
"""
_SCANNING = """
    cummax cummin cumprod cumsum log_softmax logcumsumexp softmax softmin special_log_softmax
    special_softmax
"""
_FOURIER = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft")
RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCING.split(), _reduction(1)),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], _reduction(2)),
    **dict.fromkeys(_SCANNING.split(), _scan(1)),
    **dict.fromkeys(["sort", "argsort", "glu"], _scan(1, -1)),
    **dict.fromkeys(["topk", "diff", *_FOURIER], _scan(2, -1)),
    **dict.fromkeys([f"{name}2" for name in _FOURIER], _scan(2, (-2, -1))),
    **dict.fromkeys([f"{name}n" for name in _FOURIER], _scan(2)),
    **dict.fromkeys([*_OVER_CLASSES, *_LOSSES.split()], _loss),
    **dict.fromkeys(["fft_fftshift", "fft_ifftshift"], _scan(1)),
    **dict.fromkeys(["quantile", "nanquantile"], _quantile),
    "kthvalue": _reduction(2, -1),
    "cosine_similarity": _reduction(2, 1, operands=2),
    "linalg_vecdot": _reduction(2, -1, operands=2),
}
