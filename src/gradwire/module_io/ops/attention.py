"""`scaled_dot_product_attention` as ordinary ops."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Do as the fused kernels, with one softmax of shape `(..., heads, queries, keys)`."""
    if attn_mask is not None and type(attn_mask) is not Tensor:
        attn_mask = _as_entries(attn_mask, query.device)
    device, dtype = query.device.type, query.dtype
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if autocasts and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    wide = torch.promote_types(dtype, torch.float32)  # the kernels accumulate in float32 too
    with torch.autocast(device, enabled=False) if autocasts else nullcontext():
        query, key, value = (tensor.to(dtype).to(wide) for tensor in (query, key, value))
        if enable_gqa:
            key, value = (
                t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value)
            )
        scale = query.size(-1) ** -0.5 if scale is None else scale
        scores = (query * scale) @ key.transpose(-2, -1)
        if is_causal:
            scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        sees_nothing = None
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.where(attn_mask, 0.0, -math.inf)
            # The kernels give zeros for a query whose keys are all masked, where softmax gives NaN.
            sees_nothing = (attn_mask == -math.inf).all(-1, keepdim=True)
            scores = scores + attn_mask.to(wide).masked_fill(sees_nothing, torch.finfo(wide).min)
        weights = torch.softmax(scores, -1)
        output = (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ value
        if sees_nothing is not None:
            output = output.masked_fill(sees_nothing, 0)
        return output.to(dtype)


def _as_entries(mask: Tensor, device: torch.device) -> Tensor:
    """Spell out a `CausalBias`, which is a tensor without entries."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow: it imports Dynamo

    if not isinstance(mask, CausalBias):
        return mask
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    offset = keys - queries if mask.variant == CausalVariant.LOWER_RIGHT else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(offset)
