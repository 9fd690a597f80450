"""Any other op whose examples can be followed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.ops import Call
from gradwire.routing import silence
from gradwire.routing.derived import View, origin, silenced, view_of
from gradwire.routing.follow import RULES
from gradwire.routing.follow.products import ATTENTION
from gradwire.routing.follow.recurrent import FUSED
from gradwire.routing.follow.rows import Rows, replaced, tensors_in
from gradwire.routing.shares import Shares
from gradwire.routing.sites import (
    Conditions,
    Hole,
    RerunSite,
    functional,
)

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


# What these send to one operand does not depend on the others' values.
_PLACING = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "setitem", "index_put")


def _draws(call: Call) -> bool:
    """Whether the op applies dropout."""
    if call.name in FUSED:
        packed = isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point()
        return bool(call.args[5 + packed] and call.args[6 + packed])
    return call.name == ATTENTION and bool(call.get(4, "dropout_p"))


def _unroutable(tracker: Tracker, first: Shares, call: Call) -> RoutingError:
    return RoutingError(
        f"Parameter {first.name!r} is used by {tracker.place(call.name)}, which gradwire "
        "cannot route. Write that step with ordinary ops, or leave the parameter out of the "
        "regions; gw.mark_examples helps only with activations."
    )


def rerun_use(tracker: Tracker, func: Any, call: Call, in_place: bool) -> tuple[Any] | None:
    """Run an op that will run again in the backward, once for each region."""
    name, plan = call.name.removesuffix("_"), tracker.plan
    operands = tensors_in(call.args, call.kwargs)
    tags = [tracker.weight_of(t) for t in operands]
    weights = [tag for tag in tags if tag is not None]
    first, touched = origin(weights[0]), silenced(tracker, weights)
    if name not in RULES or "out" in call.kwargs:
        if not torch.is_grad_enabled() and not touched:
            return (tracker.run(func, call, operands, in_place),)
        raise _unroutable(tracker, first, call)
    conditions = Conditions.now(operands[0].device, _draws(call))
    found: list[Rows | None] = []
    results: list[Any] = []
    for pattern in plan.patterns(touched):
        views = [
            View(t, (), ()) if g is None else view_of(t, g, pattern)
            for t, g in zip(operands, tags, strict=True)
        ]
        values = [view.value for view in views]
        args, kwargs = replaced((call.args, call.kwargs), lambda _, values=values: values.pop(0))  # type: ignore[misc]
        conditions.rewind()
        with conditions.replayable():
            out = functional(func, in_place, args, kwargs)
        outs = tensors_in((out,), {})
        if not pattern:
            found = [tracker.follow(call, outs[0], n, t) for n, t in enumerate(outs)]
            if all(rows is None for rows in found):
                return None
            if any(r is None and t.is_floating_point() for r, t in zip(found, outs, strict=True)):
                raise _unroutable(tracker, first, call)
        outs = _teach(tracker, func, call, in_place, conditions, first, views, outs, found)
        results.append((pattern, outs))
    merged = []
    for n, rows in enumerate(found):
        tensor = results[0][1][n]
        if rows is not None:
            if touched:
                own = rows._replace(tokens=()) if name in FUSED else rows
                flags = silence.flags_of(plan, own, tensor.shape, first, call.name, tensor.device)
                tensor = silence.chosen([(p, outs[n]) for p, outs in results], touched, flags)
            if in_place:
                call.input.copy_(tensor)
                tensor = call.input
            tracker.retag(tensor, rows, in_place)
        merged.append(tensor)
    if in_place:
        return (None if name == "setitem" else call.input,)
    return (replaced(out, lambda _: merged.pop(0)),)


def _teach(
    tracker: Tracker,
    func: Any,
    call: Call,
    in_place: bool,
    conditions: Conditions,
    first: Shares,
    views: Sequence[View],
    outs: list[Tensor],
    found: list[Rows | None],
) -> list[Tensor]:
    """Put the side node beside one run of the op. Updates `found` to the admitted tags."""
    name = call.name.removesuffix("_")
    claims = [shares for view in views for shares in view.shares]
    outputs = []
    for n, rows in enumerate(found):
        if rows is not None and (outs[n].is_floating_point() or outs[n].is_complex()):
            own = tracker.admit(
                rows._replace(tokens=()) if name in FUSED else rows,
                outs[n].shape,
                first,
                claims,
                call.name,
            )
            found[n] = own._replace(tokens=rows.tokens)
            outputs.append((n, own))
    if not claims or not outputs:
        return outs
    operands = tensors_in(call.args, call.kwargs)
    carriers = [t for t in operands if tracker.rows_of(t) is not None]
    saved: list[Tensor] = []
    holes, inputs, targets = [], [], []
    for tensor, view in zip(operands, views, strict=True):
        if name in _PLACING and not view.targets and tensor.is_floating_point():
            holes.append(Hole(-1, tuple(tensor.shape), tensor.dtype))
            continue
        rows = tracker.rows_of(tensor)
        if (
            rows is not None
            and rows.example is not None
            and (tensor.is_floating_point() or tensor.is_complex())  # indices stay as they are
            and tracker.fits(call, tensor, outs[0], outputs[0][1])
        ):
            # With another sequence in the op, an excluded position may still be read by the rest.
            by_token = len(carriers) == 1 and len(outputs[0][1].tokens) == len(rows.tokens)
            inputs.append((len(saved), rows if by_token else rows._replace(tokens=())))
        targets += [(len(saved), shares) for shares in view.shares]
        holes.append(Hole(len(saved)))
        saved.append(view.value.clone() if in_place and tensor is call.input else view.value)
    args, kwargs = replaced((call.args, call.kwargs), lambda _: holes.pop(0))
    site = RerunSite(
        call.name,
        func,
        in_place,
        args,
        kwargs,
        conditions,
        tuple(inputs),
        tuple(outputs),
        tuple(targets),
    )
    taught = tracker.side(
        site, saved, [outs[n] for n, _ in outputs], [t for view in views for t in view.targets]
    )
    outs = list(outs)
    for (n, _), tensor in zip(outputs, taught, strict=True):
        outs[n] = tensor
    return outs
