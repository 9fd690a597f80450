"""In-place writes to tensors computed from parameters alone, and to views of them.

Each region has its own copy of such a tensor, so a write to a view is replayed on its parent, and
the parent's other views are taken anew when they are next used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import base_of, version_of
from gradwire.core.private.tracing import traced_version_and_memory
from gradwire.ops import Call
from gradwire.routing.derived import (
    Derived,
    Source,
    View,
    Weight,
    derive,
    origin,
    view_of,
)
from gradwire.routing.follow.pointwise import DETACHING
from gradwire.routing.follow.rows import replaced, tensors_in
from gradwire.routing.follow.shapes import RESHAPING_IN_PLACE
from gradwire.routing.shares import Shares
from gradwire.routing.sites import functional

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


def _refusal(tag: Weight) -> RoutingError:
    return RoutingError(
        f"A tensor computed from parameter {origin(tag).name!r} was changed in place through "
        "another view of it. Write that step out of place."
    )


def _shared(first: Tensor, second: Tensor) -> bool:
    plain = first.layout is second.layout is torch.strided and first.numel() > 0
    return plain and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


def _as_weight(tracker: Tracker, tensor: Tensor, first: Shares) -> Derived:
    """Return a tensor's tag, or one that lets writes to a constant be noticed."""
    tag = tracker.weight_of(tensor)
    return (
        tag
        if isinstance(tag, Derived)
        else Derived(first, (), {(): View(tensor.detach(), (), ())}, -1, ())
    )


def _adopt(tracker: Tracker, tensor: Tensor, first: Shares) -> Derived | None:
    """Make a constant that weights are written into a weight, along with its base."""
    base = base_of(tensor)
    if tensor.requires_grad or (base is not None and tracker.tag_of(base) is not None):
        return None
    tag = _as_weight(tracker, tensor, first)
    if base is not None:
        shift = tensor.storage_offset() - base.storage_offset()
        geometry = _layout(tensor)

        def view(whole: Tensor) -> Tensor:
            return whole.as_strided(geometry[0], geometry[1], whole.storage_offset() + shift)

        tracker.tag(base, whole := _as_weight(tracker, base, first))
        tag = tag._replace(source=Source(base, whole, view, False, _layout(base)))
    tracker.tag(tensor, tag)
    return tag


def _link(tracker: Tracker, func: Any, call: Call, own: Weight, result: Any) -> None:
    """Note which of an op's results are views of its first operand."""
    parent, value = call.input, view_of(call.input, own, ()).value
    for n, out in enumerate(tensors_in((result,), {})):
        tag = _as_weight(tracker, out, origin(own))
        if out is not parent and _shared(tag.views[()].value, value):

            def view(base: Tensor, n: int = n) -> Tensor:
                args, kwargs = replaced(
                    (call.args, call.kwargs), lambda t: base if t is parent else t
                )
                return tensors_in((func(*args, **kwargs),), {})[n]

            source = Source(parent, own, view, call.name in DETACHING, _layout(parent))
            if isinstance(own, Derived) or tag.silenced:
                tracker.tag(out, tag._replace(version=-1, source=source))


def _refresh(tracker: Tracker, tensor: Tensor) -> None:
    tag = tracker.weight_of(tensor)
    if (
        not isinstance(tag, Derived)
        or tag.source is None
        or not isinstance(tag.source.tag, Derived)
    ):
        return
    source = tag.source
    if _layout(source.parent) != source.layout:
        raise _refusal(tag)
    _refresh(tracker, source.parent)
    now = tracker.weight_of(source.parent)
    if not isinstance(now, Derived):
        if getattr(source.parent, tracker.key, None) is None:  # it belongs to another scope
            return
        raise _refusal(tag)
    if now.views is not source.tag.views:
        call = Call("detach" if source.detaches else "view", (source.parent,), {})
        with torch.enable_grad():
            out = derive(tracker, source.view, call, [source.parent], False)
        new = _as_weight(tracker, out, tag.origin)
        tracker.tag(tensor, new._replace(version=-1, source=source._replace(tag=now)))


def _write_back(tracker: Tracker, tensor: Tensor, source: Source) -> None:
    parent, tag = source.parent, source.tag
    if not isinstance(tag, Derived):  # the parameter itself, through `.data` or without gradients
        own = tracker.weight_of(tensor)
        source.view(parent.data).copy_(tensor if own is None else view_of(tensor, own, ()).value)
        return

    def merge(copy: Tensor, new: Tensor) -> None:
        view = source.view(copy)
        if not _shared(view, copy):
            raise _refusal(tag)
        view.copy_(new.detach() if source.detaches else new)

    tracker.tag(parent, tag._replace(version=version_of(parent)))
    with torch.enable_grad():
        derive(tracker, merge, Call("copy_", (parent, tensor), {}), [parent, tensor], True)
    if tag.source is not None:
        _write_back(tracker, parent, tag.source)
    _relink(tracker, parent, tag.source)


def _relink(tracker: Tracker, tensor: Tensor, source: Source | None) -> None:
    if source is not None:
        tag = _as_weight(tracker, tensor, origin(source.tag))
        tracker.tag(tensor, tag._replace(version=-1, source=source))


def _unrecorded(func: Any, name: str) -> Any:
    """Make an in-place op change values and leave the gradient alone, as under `no_grad`."""

    def run(copy: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            copy.copy_(
                args[0] if name == "set.data" else functional(func, True, (copy, *args), kwargs)
            )

    return run


def _reshape(tracker: Tracker, func: Any, call: Call, own: Derived) -> Tensor:
    """Change a tensor's axes in place, which writes nothing."""

    def moved(tensor: Tensor) -> Tensor:
        out: Tensor = getattr(tensor, call.name[:-1])(*call.args[1:], **call.kwargs)
        return out

    tensor: Tensor = call.input
    with torch.enable_grad():
        new = tracker.weight_of(
            derive(tracker, moved, Call("view", (tensor,), {}), [tensor], False)
        )
    root, tag = tensor, own
    while tag.source is not None and isinstance(tag.source.tag, Derived):
        root, tag = tag.source.parent, tag.source.tag
    func(*call.args, **call.kwargs)
    tracker.tag(root, tag._replace(version=version_of(root)))  # views share one count of changes
    tracker.tag(
        tensor, new._replace(version=version_of(tensor)) if isinstance(new, Derived) else None
    )
    if (old := own.source) is not None:
        _relink(tracker, tensor, old._replace(view=lambda base: moved(old.view(base))))
    return tensor


def before_use(tracker: Tracker, operands: list[Tensor], in_place: bool, data: bool) -> None:
    """Bring the views among an op's operands up to date, or refuse what cannot be replayed."""
    if not torch.compiler.is_dynamo_compiling():
        for tensor in operands:
            _refresh(tracker, tensor)
        tag = tracker.weight_of(operands[0])
        viewing = isinstance(tag, Derived) and tag.source is not None
        if isinstance(tag, Derived) and in_place and data and viewing:
            raise _refusal(tag)
        return
    before = tracker.overwritten  # a graph cannot replay: it refuses to read what was overwritten
    for n, tensor in enumerate(operands if in_place or before else ()):
        tag = tracker.weight_of(tensor)
        if isinstance(tag, Derived):
            memory = traced_version_and_memory(tag.views[()].value)[1]
            if memory in before:
                raise _refusal(tag)
            if in_place and n == 0:
                tracker.overwritten += (memory,)


def derive_aliased(
    tracker: Tracker, func: Any, call: Call, operands: list[Tensor], in_place: bool
) -> Any:
    """Do `derive`, and keep the result's aliases true."""
    own = tracker.weight_of(call.input)
    if (
        own is None
        and not torch.compiler.is_dynamo_compiling()
        and (in_place or call.name == "set.data")
    ):
        first = next(tag for tag in map(tracker.weight_of, operands) if tag is not None)
        own = _adopt(tracker, call.input, origin(first))
        in_place = in_place or own is not None
    if own is None or torch.compiler.is_dynamo_compiling():
        return derive(tracker, func, call, operands, in_place)
    if not in_place:
        result = derive(tracker, func, call, operands, False)
        _link(tracker, func, call, own, result)
        return result
    assert isinstance(own, Derived)
    if call.name == "detach_" and not call.input.requires_grad:
        return call.input
    if call.name in RESHAPING_IN_PLACE:
        return _reshape(tracker, func, call, own)
    if call.name == "set.data":  # which gives the tensor other memory
        func(call.input, call.args[1].detach().clone())
        own = own._replace(source=None)
    if call.name == "set.data" or (not torch.is_grad_enabled() and own.views[()].targets):
        with torch.enable_grad():
            result = derive(tracker, _unrecorded(func, call.name), call, operands, True)
    else:
        result = derive(tracker, func, call, operands, True)
    if own.source is not None:
        _write_back(tracker, call.input, own.source)
        _relink(tracker, call.input, own.source)
    return result
