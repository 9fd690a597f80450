"""Recognise an optimizer that steps copies of the parameters, which are then written back."""

import gc
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.core.optimizers.guarded_step import GuardedStep
from gradwire.core.tensors import entries
from gradwire.core.tensors.entry_mask import EntryMask
from gradwire.core.tensors.shards import is_sharded, local
from gradwire.torch_compat.modules import PARAMETERS

_PROBES = 8  # entries by which a parameter is looked for in a flat buffer
_MOST_PLACES = 64  # in one buffer. Only a constant tensor fits in more

_in_modules: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()


def equal_copies(others: Iterable[Tensor], tensor: Tensor, zeros: EntryMask | None) -> list[Tensor]:
    """List those of `others` that equal `tensor` once they are rounded to its dtype.

    Entries in `zeros` are not compared. From a flat buffer, each part that matches is listed.
    """
    found = []
    for other in others:
        if is_sharded(other) != is_sharded(tensor) or other.is_meta or tensor.is_meta:
            continue
        for part in [other] if other.shape == tensor.shape else _places(other, tensor, zeros):
            rounded = part.detach().to(tensor.device, tensor.dtype)
            if torch.equal(_own_values(rounded, zeros), _own_values(tensor, zeros)):
                found.append(part)
    return found


def _own_values(tensor: Tensor, zeros: EntryMask | None) -> Tensor:
    """Return this rank's entries, with those in `zeros` at zero."""
    if zeros:
        entries.zero_(tensor := tensor.detach().clone(), zeros)
    return local(tensor)


def _places(flat: Tensor, tensor: Tensor, zeros: EntryMask | None) -> Iterator[Tensor]:
    """Yield the parts of a flat buffer that agree with a few entries, each with its gradient."""
    count = tensor.numel()
    if flat.ndim != 1 or len(flat) < count or is_sharded(flat):
        return
    values, rounded = tensor.detach().reshape(-1).to(flat.device), flat.detach().to(tensor.dtype)
    compared = torch.ones_like(tensor, dtype=torch.bool)
    probes = (entries.zeroed(compared, zeros) if zeros else compared).reshape(-1).nonzero()[:, 0]
    fits = torch.ones(len(flat) - count + 1, dtype=torch.bool, device=flat.device)
    for at in probes[:: max(1, len(probes) // _PROBES)].tolist():
        fits &= rounded[at : at + len(fits)] == values[at]
    for start in fits.nonzero()[:_MOST_PLACES, 0].tolist():
        part = flat.detach()[start : start + count].view(tensor.shape)
        if flat.grad is not None:
            part.grad = flat.grad[start : start + count].view(tensor.shape)
        yield part


def find_master(step: GuardedStep, tensor: Tensor, zeros: EntryMask | None) -> Tensor | None:
    """Return the optimizer's copy of a parameter, if it is sure to be one.

    A master weight has the parameter's values, in another dtype or on another device. But so may
    a second model that trains beside this one. So the copy must also have a multiple of the
    parameter's gradient, or belong to no module.
    """
    kind, grad = (tensor.dtype, tensor.device), tensor.grad
    others = [t for t in step.parameters.values() if (t.dtype, t.device) != kind]
    copies = equal_copies([t for t in others if t.grad is not None], tensor, zeros)
    found = [t for t in copies if grad is not None and _is_multiple(t.grad, grad)]
    if copies and not found and _is_distinctive(tensor, zeros):
        found = [t for t in copies if not _belongs_to_a_module(step, t)]
    return found[0] if len(found) == 1 else None


def _is_distinctive(tensor: Tensor, zeros: EntryMask | None) -> bool:
    """Whether the values vary. Many unrelated tensors are all zeros or all ones."""
    values = _own_values(tensor, zeros)
    values = values[values != 0]
    return bool((values != values[:1]).any())


def _is_multiple(first: Tensor | None, second: Tensor) -> bool:
    assert first is not None
    first, second = (local(t).to_dense().to(first.device).float() for t in (first, second))
    if not (first.any() and second.any()):
        return False
    return torch.allclose(first / first.abs().max(), second / second.abs().max(), 1e-5, 0)


def _belongs_to_a_module(step: GuardedStep, tensor: Tensor) -> bool:
    """Search all objects for the tensor's module, since a parameter does not know its own."""
    if step.optimizer not in _in_modules:
        modules = (o for o in gc.get_objects() if issubclass(type(o), nn.Module))
        owned = (p for m in modules for p in vars(m).get(PARAMETERS, {}).values())
        _in_modules[step.optimizer] = step.parameters.keys() & map(id, owned)
    return id(tensor) in _in_modules[step.optimizer]
