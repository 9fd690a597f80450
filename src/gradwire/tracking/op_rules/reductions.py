"""Ops that combine entries along axes named in their arguments, and losses."""

from typing import Any

from torch import Tensor

from gradwire.core.containers import op_tensors
from gradwire.kernels import Call
from gradwire.tracking.op_rules.elementwise import broadcasting
from gradwire.tracking.op_rules.spec import (
    SUMMED,
    Link,
    OpSpec,
    PerResult,
    Rule,
    axes,
    blended,
    each,
    unknown,
)
from gradwire.tracking.tags import TagOf


def _without(ndim: int, gone: list[int], keep: bool) -> tuple[int, ...]:
    """Return the move of a sum over the axes `gone`."""
    return tuple(
        SUMMED if d in gone else d if keep else d - sum(1 for g in gone if g < d)
        for d in range(ndim)
    )


def _reduction(position: int, default: Any = None, operands: int = 1) -> Rule:
    """Make the rule of an op like `sum`, whose `dim` argument has this position and default."""

    def rule(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
        tensors = op_tensors(call.args, call.kwargs)
        if call.name in ("max", "min") and len(tensors) == 2:
            return broadcasting(call, out, tag_of)
        tensors = tensors[:operands]
        ndim, dims = max(t.ndim for t in tensors), call.get(position, "dim", default)
        everything = dims is None or isinstance(dims, bool) or dims == () or dims == []
        gone = list(range(ndim)) if everything else axes(dims, ndim)
        move = _without(ndim, gone, out.ndim == ndim)
        return [(t, move[ndim - t.ndim :]) for t in tensors]

    return rule


def _quantile(call: Call, out: Any, tag_of: TagOf) -> list[Link] | PerResult:
    several = isinstance(call.get(1, "q"), Tensor)  # which may add an axis in front
    return [(call.input, None)] if several else _reduction(2)(call, out, tag_of)


def _scan(position: int, default: Any = None, keyword: str = "dim") -> Rule:
    """Make the rule of an op like `softmax`, which keeps the axes along which it combines."""

    def rule(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
        x, dims = call.input, call.get(position, keyword, default)
        if dims is None and "softm" in call.name:  # PyTorch's old choice of an axis
            dims = 0 if x.ndim in (0, 1, 3) else 1
        if out.ndim != x.ndim or len(op_tensors(call.args, call.kwargs)) > 1:
            return unknown(call, out, tag_of)
        over = list(range(x.ndim)) if dims is None else axes(dims, x.ndim)
        return [(x, tuple(blended(d) if d in over else d for d in range(x.ndim)))]

    return rule


def _loss(call: Call, out: Any, tag_of: TagOf) -> list[Link]:
    """Link a loss of scores and targets. Scores may have one more axis, of classes or features."""
    scores, *others = op_tensors(call.args, call.kwargs)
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

OPS = {
    **each(_REDUCING, OpSpec(_reduction(1))),
    **each("norm linalg_norm linalg_vector_norm", OpSpec(_reduction(2))),
    **each(_SCANNING + "fft_fftshift fft_ifftshift", OpSpec(_scan(1))),
    **each("sort argsort glu", OpSpec(_scan(1, -1))),
    **each("topk diff fft_fft fft_ifft fft_rfft fft_irfft", OpSpec(_scan(2, -1))),
    **each("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", OpSpec(_scan(2, (-2, -1)))),
    **each("fft_fftn fft_ifftn fft_rfftn fft_irfftn", OpSpec(_scan(2))),
    **each(_LOSSES + " ".join(_OVER_CLASSES), OpSpec(_loss, by_shape=True)),
    **each("quantile nanquantile", OpSpec(_quantile)),
    "kthvalue": OpSpec(_reduction(2, -1)),
    "cosine_similarity": OpSpec(_reduction(2, 1, operands=2), by_shape=True),
    "linalg_vecdot": OpSpec(_reduction(2, -1, operands=2), by_shape=True),
}
