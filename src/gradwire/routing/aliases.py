"""In-place writes to tensors computed from parameters alone, and to views of them.

Each region has its own copy of such a tensor, so a write to a view is replayed on its parent, and
the parent's other views are taken anew when they are next used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import version_of
from gradwire.core.private.tracing import traced_version_and_memory
from gradwire.ops import Call
from gradwire.routing.derived import Derived, Source, View, Weight, derive, origin, view_of
from gradwire.routing.follow.pointwise import DETACHING
from gradwire.routing.follow.rows import replaced, tensors_in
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


def _link(tracker: Tracker, func: Any, call: Call, own: Weight, result: Any) -> None:
    """Note which of an op's results are views of its first operand."""
    parent, value = call.input, view_of(call.input, own, ()).value
    for n, out in enumerate(tensors_in((result,), {})):
        tag = tracker.weight_of(out) or Derived(origin(own), (), {(): View(out, (), ())}, -1, ())
        if isinstance(tag, Derived) and _shared(tag.views[()].value, value):

            def view(base: Tensor, n: int = n) -> Tensor:
                args, kwargs = replaced(
                    (call.args, call.kwargs), lambda t: base if t is parent else t
                )
                return tensors_in((func(*args, **kwargs),), {})[n]

            source = Source(parent, own, view, call.name in DETACHING)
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
        new = tracker.weight_of(out) or Derived(tag.origin, (), {(): View(out, (), ())}, -1, ())
        assert isinstance(new, Derived)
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
    tag = tracker.weight_of(tensor)
    if source is not None:
        tag = tag or Derived(origin(source.tag), (), {(): View(tensor, (), ())}, -1, ())
        assert isinstance(tag, Derived)
        tracker.tag(tensor, tag._replace(version=-1, source=source))


def _unrecorded(func: Any, name: str) -> Any:
    """Make an in-place op change values and leave the gradient alone, as under `no_grad`."""

    def run(copy: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            copy.copy_(
                args[0] if name == "set.data" else functional(func, True, (copy, *args), kwargs)
            )

    return run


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
    if own is None or torch.compiler.is_dynamo_compiling():
        return derive(tracker, func, call, operands, in_place)
    if not in_place:
        result = derive(tracker, func, call, operands, False)
        _link(tracker, func, call, own, result)
        return result
    assert isinstance(own, Derived)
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
