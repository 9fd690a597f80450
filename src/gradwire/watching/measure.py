"""Reduce a tensor to a few numbers without waiting for its device."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.shards import is_sharded, local

SQUARES, PEAK, ZEROS, NON_FINITE, COUNT = range(5)
Moments = Tensor | tuple[float, ...]
"""The five numbers above: a tensor on an accelerator, floats on the CPU."""

_CHUNK = 1 << 19  # entries that stay in the cache between passes, and sum accurately in float32
_SAFE = (1e-14, 1e14)  # peaks whose squares neither vanish nor overflow in float32


def wide(device: torch.device) -> torch.dtype:
    """Return the widest float that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def stored(tensor: Tensor) -> tuple[Tensor, int]:
    """Return the real values that this rank stores, and the count of entries they stand for."""
    values = local(tensor) if is_sharded(tensor) else tensor.detach()
    count = values.numel()
    if values.is_nested or values.layout is not torch.strided:
        # A repeated index must be summed before it is squared.
        values = (values.coalesce() if values.is_sparse else values.contiguous()).values()
    return (values.abs() if values.is_complex() else values), count


def moments(tensor: Tensor) -> Moments:
    """Return the sum of squares, the peak magnitude, and the zero, non-finite and total counts."""
    values, count = stored(tensor)
    if not values.numel():
        return (0.0, 0.0, count, 0.0, count)
    if values.is_cpu and (quick := _on_host(values, count)) is not None:
        return quick
    sizes = _widened(values).abs()
    peak = sizes.amax()
    # Divided by the peak, so that 1e-30 and 1e30 both keep their norm.
    unit = torch.where(peak.isfinite() & (peak > 0), peak, 1.0)
    zeros, bad = count - sizes.count_nonzero(), (sizes * 0).count_nonzero()
    kind = wide(values.device)
    norm = torch.linalg.vector_norm(sizes.div_(unit)).to(kind) * unit
    parts = (norm.square(), peak, zeros, bad, torch.full_like(zeros, count))
    return torch.stack([part.to(kind) for part in parts])


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _chunks(values: Tensor) -> Iterable[Tensor]:
    """Yield the entries in the order of memory, which for a transposed tensor needs no copy."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    flat = values.reshape(-1)
    return map(_widened, flat.split(_CHUNK) if flat.numel() > _CHUNK else (flat,))


def _on_host(values: Tensor, count: int) -> tuple[float, ...] | None:
    """The CPU has nothing to wait for, so it checks afterwards. `None`: the values are extreme."""
    squares = peak = 0.0
    zeros = count - values.numel()
    for chunk in _chunks(values):
        squares += chunk.dot(chunk).item()
        low, high = torch.aminmax(chunk)
        peak = max(peak, -low.item(), high.item())
        # Counting is slow, above all on floats, and most gradients have no zero.
        flags = chunk.bool().view(torch.uint8)
        if not flags.amin().item():
            zeros += flags.numel() - int(flags.count_nonzero())
    if math.isfinite(squares) and (peak == 0 or _SAFE[0] < peak < _SAFE[1]):
        return (squares, peak, zeros, 0.0, count)
    return None


def unit_peaks(grad: Tensor, axis: int, known: Moments) -> Tensor | None:
    """Return the largest magnitude of each unit along `axis`, or `None` if surely none is 0."""
    if isinstance(known, tuple) and known[ZEROS] < grad.numel() // grad.shape[axis]:
        return None
    others = [d for d in range(grad.ndim) if d != axis % grad.ndim]
    sizes = grad.detach().abs()
    return sizes.amax(others) if others else sizes


def squares(tensor: Tensor) -> Tensor | float:
    """Return the sum of the squares of a tensor's entries."""
    tensor, _ = stored(tensor)
    if not tensor.is_cpu:
        norm: Tensor = torch.linalg.vector_norm(_widened(tensor))
        return norm.to(wide(tensor.device)).square()
    return sum(chunk.dot(chunk).item() for chunk in _chunks(tensor))


def total(tensor: Tensor) -> Tensor:
    """Return a sum, which is finite if the entries are."""
    values, _ = stored(tensor)
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))


def stacked(values: Sequence[Any], device: torch.device) -> Tensor:
    """Stack tensors, floats or tuples of floats on one device."""
    kind = wide(device)
    if not any(isinstance(value, Tensor) for value in values):
        return sent(values, device, kind)
    return torch.stack(
        [v.to(device, kind) if isinstance(v, Tensor) else sent(v, device, kind) for v in values]
    )


def sent(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy Python numbers to a device without waiting for it."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
