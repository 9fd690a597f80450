"""The side node under `torch.compile`.

Its backward is one opaque operator that runs the eager code. So the graph does not depend on the
weights, which may even come after the forward, and excluded rows are still skipped.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.compiler import constant
from gradwire.routing.plan import Plan
from gradwire.routing.sites import Site
from gradwire.routing.tickets import Ticketed, holder

_outlines: list[Any] = []


def _outline(value: Any, ints: list[int], tensors: list[Tensor]) -> Any:
    """Describe a site in constants, moving what may differ between runs to the two lists."""
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return ("tensor",)
    if isinstance(value, Ticketed):
        tensors.append(value.ticket.detach())  # type: ignore[attr-defined]
        return ("ticket",)
    if isinstance(value, int) and not isinstance(value, bool):
        ints.append(value)
        return ("int",)
    if isinstance(value, dict):
        return ("dict", _outline(tuple(value.items()), ints, tensors))
    if isinstance(value, slice):
        return ("slice", _outline((value.start, value.stop, value.step), ints, tensors))
    if isinstance(value, (tuple, list)):
        return ("items", type(value), tuple(_outline(item, ints, tensors) for item in value))
    return ("constant", value)


def _rebuilt(outline: Any, ints: Iterator[Any], tensors: Iterator[Tensor]) -> Any:
    match outline:
        case ("tensor",):
            return next(tensors)
        case ("ticket",):
            return holder(next(tensors))
        case ("int",):
            return next(ints)
        case ("dict", items):
            return dict(_rebuilt(items, ints, tensors))
        case ("slice", parts):
            return slice(*_rebuilt(parts, ints, tensors))
        case ("items", kind, items):
            values = [_rebuilt(item, ints, tensors) for item in items]
            return kind(*values) if hasattr(kind, "_fields") else kind(values)
    return outline[1]


@constant
def _number_of(outline: Any) -> int:
    if outline not in _outlines:
        _outlines.append(outline)
    return _outlines.index(outline)


def _gradients(
    number: int,
    ints: list[int],
    tensors: list[Tensor],
    grads: list[Tensor],
    like: list[Tensor],
    sizes: list[int],
) -> list[Tensor]:
    ticket, site, saved = _rebuilt(_outlines[number], iter(ints), iter(tensors))
    plan = holder(ticket)
    assert isinstance(plan, Plan)
    if not plan.ready:
        plan.begin_backward()
    found = site.gradients(plan, saved, grads)
    incoming = {grad.untyped_storage().data_ptr() for grad in grads}
    dense = [grad.to_dense().to(to).contiguous() for grad, to in zip(found, like, strict=True)]
    return [g.clone() if g.untyped_storage().data_ptr() in incoming else g for g in dense]


def _fake(*args: Any) -> list[Tensor]:
    like, lengths = args[-2], iter(args[-1])
    return [to.new_empty([next(lengths) for _ in range(to.ndim)]) for to in like]


_LIBRARY = torch.library.Library("gradwire", "FRAGMENT")
_LIBRARY.define(
    "routed_gradients(int number, SymInt[] ints, Tensor[] tensors, Tensor[] grads, Tensor[] like,"
    " SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_LIBRARY.impl("routed_gradients", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake("gradwire::routed_gradients", _fake, lib=_LIBRARY)


class _TracedSide(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, number: int, ints: list[int], held: int, count: int, *tensors: Tensor
    ) -> Any:
        targets = tensors[held + count :]
        ctx.number, ctx.ints, ctx.held = number, ints, held
        ctx.sizes = [n for target in targets for n in target.shape]
        ctx.like = [(t.ndim, t.dtype, t.device) for t in targets]
        ctx.save_for_backward(*tensors[:held])
        # An alias that crosses a graph break crashes on an in-place op; Inductor drops the copy.
        return tuple(t.clone() for t in tensors[held : held + count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        like = [torch.empty([0] * ndim, dtype=dtype, device=at) for ndim, dtype, at in ctx.like]
        found = torch.ops.gradwire.routed_gradients(
            ctx.number, ctx.ints, list(ctx.saved_tensors), list(grads), like, ctx.sizes
        )
        return (*[None] * (4 + ctx.held), *grads, *found)


def traced_side(
    site: Site,
    ticket: Tensor,
    saved: Sequence[Tensor],
    results: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> Any:
    """Do what `Side.apply` does, in a way that Dynamo can trace."""
    ints: list[int] = []
    tensors: list[Tensor] = []
    number = _number_of(_outline((ticket, site, tuple(saved)), ints, tensors))
    return _TracedSide.apply(number, ints, len(tensors), len(results), *tensors, *results, *targets)
