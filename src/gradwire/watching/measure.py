"""Reduce a tensor to a few statistics, without waiting for an accelerator."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradwire.core.shards import is_sharded, local

SQUARES, PEAK, ZEROS, NON_FINITE, COUNT = range(5)
Moments = Tensor | tuple[float, ...]
"""Five statistics of a tensor, indexed by the constants above. On the CPU they are floats."""

_CHUNK = 1 << 19  # entries that stay in the cache between passes, and sum accurately in float32
_SAFE = (1e-14, 1e14)  # peaks whose squares neither vanish nor overflow in float32


def widest_float(device: torch.device) -> torch.dtype:
    """Return the widest float that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def local_values(tensor: Tensor) -> tuple[Tensor, int]:
    """Return this rank's values, dense and real, and their count with a sparse tensor's zeros."""
    values = local(tensor) if is_sharded(tensor) else tensor.detach()
    count = values.numel()
    if values.is_nested or values.layout is not torch.strided:
        # A repeated index must be summed before it is squared.
        values = (values.coalesce() if values.is_sparse else values.contiguous()).values()
    return (values.abs() if values.is_complex() else values), count


def moments(tensor: Tensor) -> Moments:
    """Return the sum of squares, the peak magnitude, and the zero, non-finite and total counts."""
    values, count = local_values(tensor)
    if not values.numel():
        return (0.0, 0.0, count, 0.0, count)
    if values.is_cpu and (quick := _moments_on_cpu(values, count)) is not None:
        return quick
    sizes = _at_least_float32(values).abs()
    peak = sizes.amax()
    # Divide by the peak first, or the squares of 1e-30 and 1e30 would leave float32's range.
    unit = torch.where(peak.isfinite() & (peak > 0), peak, 1.0)
    zeros, bad = count - sizes.count_nonzero(), (sizes * 0).count_nonzero()
    kind = widest_float(values.device)
    norm = torch.linalg.vector_norm(sizes.div_(unit)).to(kind) * unit
    parts = (norm.square(), peak, zeros, bad, torch.full_like(zeros, count))
    return torch.stack([part.to(kind) for part in parts])


def _at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _chunks(values: Tensor) -> Iterable[Tensor]:
    """Yield the entries in the order of memory, which for a transposed tensor needs no copy."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    flat = values.reshape(-1)
    return map(_at_least_float32, flat.split(_CHUNK) if flat.numel() > _CHUNK else (flat,))


def _moments_on_cpu(values: Tensor, count: int) -> tuple[float, ...] | None:
    """A faster way where reading a value is free. Returns `None` if float32 was not enough."""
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


def sum_of_squares(tensor: Tensor) -> Tensor | float:
    """Return the sum of the squares of a tensor's entries."""
    tensor, _ = local_values(tensor)
    if not tensor.is_cpu:
        norm: Tensor = torch.linalg.vector_norm(_at_least_float32(tensor))
        return norm.to(widest_float(tensor.device)).square()
    return sum(chunk.dot(chunk).item() for chunk in _chunks(tensor))


def total(tensor: Tensor) -> Tensor:
    """Return the sum of the entries: a cheap way to see later whether any was non-finite."""
    values, _ = local_values(tensor)
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))


def stacked(values: Sequence[Moments | float], device: torch.device) -> Tensor:
    """Stack tensors, floats or tuples of floats on one device."""
    kind = widest_float(device)
    if not any(isinstance(value, Tensor) for value in values):
        return to_device(values, device, kind)
    return torch.stack(
        [
            v.to(device, kind) if isinstance(v, Tensor) else to_device(v, device, kind)
            for v in values
        ]
    )


def to_device(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy Python numbers to a device without waiting for it."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
