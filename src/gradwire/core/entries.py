"""Zero, copy and put back the entries of a `EntryMask`, bit for bit, on any device or shard."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradwire.core.entry_mask import EntryMask
from gradwire.core.shards import local, placement, shard_like
from gradwire.torch_compat.tensors import is_func_wrapped

# On the CPU, `where` and `masked_fill` branch on each entry, which is some six times slower on a
# random mask than arithmetic on the entries' bits. That is as exact, NaN and signed zeros included.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_markers: WeakKeyDictionary[EntryMask, dict[tuple[Any, ...], Tensor]] = WeakKeyDictionary()


def _marker(cover: EntryMask, tensor: Tensor) -> Tensor:
    """Return the cover's local indices along its axis, or its local mask, beside `tensor`."""
    known = _markers.setdefault(cover, {})
    key = (tensor.device, *placement(tensor))
    if key not in known:
        with torch.inference_mode(False):
            mask = shard_like(cover.mask(), tensor)
            marker = mask if cover.dim is None else mask.flatten().nonzero().flatten()
            known[key] = marker.clone() if marker.is_inference() else marker
    return known[key]


def _bits(tensor: Tensor) -> Tensor | None:
    plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    kind = _BITS.get(tensor.element_size()) if plain and tensor.is_cpu else None
    return None if kind is None else tensor.view(kind)


def zero_(tensor: Tensor, cover: EntryMask) -> None:
    """Set the entries to zero, unseen by autograd."""
    data = local(tensor)
    if data.is_meta or not data.numel():
        return
    if cover.whole:
        data.zero_()
    elif cover.dim is not None:
        data.index_fill_(cover.dim, _marker(cover, tensor), 0)
    elif (bits := _bits(data)) is not None:
        bits.addcmul_(bits, _marker(cover, tensor), value=-1)
    else:
        data.masked_fill_(_marker(cover, tensor), 0)


def zeroed(grad: Tensor, cover: EntryMask) -> Tensor:
    """Return a new tensor with the entries at zero. It is differentiable, and may be sparse."""
    if grad.is_sparse:
        grad = grad.coalesce()
        held = cover.mask().to(grad.device).expand(cover.shape)[tuple(grad.indices())]
        values = grad.values().masked_fill(held, 0)
        return torch.sparse_coo_tensor(
            grad.indices(), values, grad.shape, is_coalesced=True, check_invariants=False
        )
    if cover.whole:
        return torch.zeros_like(grad)
    if grad.is_meta:
        return grad
    marker = _marker(cover, grad)
    if cover.dim is not None:
        return grad.index_fill(cover.dim, marker, 0)
    if grad.requires_grad or is_func_wrapped(grad) or (bits := _bits(grad)) is None:
        return grad.masked_fill(marker, 0)
    return torch.addcmul(bits, bits, marker, value=-1).view(grad.dtype)


def copy(tensor: Tensor, cover: EntryMask) -> Tensor:
    """Copy this rank's entries, for `put_`. Along an axis, the copy holds those slices alone."""
    data = local(tensor)
    if cover.dim is None or not data.numel():
        return data.clone()
    return data.index_select(cover.dim, _marker(cover, tensor))


def put_(tensor: Tensor, cover: EntryMask, copied: Tensor) -> None:
    """Give the entries the values that `copy` took, unseen by autograd. It uses `copied` up."""
    data = local(tensor)
    if data.is_meta or not data.numel():
        return
    if cover.whole:
        data.copy_(copied)
    elif cover.dim is not None:
        data.index_copy_(cover.dim, _marker(cover, tensor), copied)
    elif (bits := _bits(data)) is not None:
        bits.addcmul_(copied.view(bits.dtype).sub_(bits), _marker(cover, tensor))
    else:
        torch.where(_marker(cover, tensor), copied, data, out=data)


def assign_(tensor: Tensor, cover: EntryMask, whole: Tensor) -> None:
    """Give the entries their values in `whole`, a plain tensor of the full shape."""
    if not tensor.is_meta and local(tensor).numel():
        part = shard_like(whole.to(tensor.dtype), tensor)
        if cover.dim is None:
            put_(tensor, cover, part.clone())
        else:
            put_(tensor, cover, part.index_select(cover.dim, _marker(cover, tensor)))
