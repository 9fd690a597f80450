"""Tensors computed from parameters and constants alone, such as a position embedding.

They have no example axis, so weights cannot apply until they meet data. Until then the
computation runs once for each region, each copy sending its gradient to that region's entries,
and once more for each way of silencing it. The model holds an alias that takes no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import version_of
from gradwire.core.private.tracing import traced_version_and_memory
from gradwire.ops import Call
from gradwire.routing.follow.pointwise import DETACHING
from gradwire.routing.follow.rows import left_behind, replaced, tensors_in
from gradwire.routing.gates import Leaf
from gradwire.routing.repeating import repeatable
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.side import Tie
from gradwire.routing.sites import PartSite, TrapSite

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker

Pattern = tuple[int, ...]
"""The regions that are silenced."""


class View(NamedTuple):
    """A weight under one pattern: its value, and the tensors that take its gradient."""

    value: Tensor
    shares: tuple[Shares, ...]
    targets: tuple[Tensor, ...]

    @staticmethod
    def of(copies: Sequence[tuple[Shares | None, Tensor]]) -> View:
        """Make a view from equal tensors, each with the claim that its gradient serves."""
        live = [(claim, t) for claim, t in copies if claim is not None and t.requires_grad]
        return View(copies[0][1].detach(), tuple(c for c, _ in live), tuple(t for _, t in live))


class Derived(NamedTuple):
    """The tag of such a tensor. `origin` is one of the parameters that it comes from.

    `pending` is for a reentrant checkpoint's first run: the claims that its second will have.
    """

    origin: Shares
    silenced: Pattern
    views: dict[Pattern, View]
    version: int
    pending: tuple[Shares, ...]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return left_behind(self, protocol)


Weight = Leaf | Derived


def origin(tag: Weight) -> Shares:
    """Return a parameter that the weight comes from."""
    return tag.shares if isinstance(tag, Leaf) else tag.origin


def silenced(tracker: Tracker, tags: Sequence[Weight]) -> Pattern:
    """Return the silenced regions that these weights depend on."""
    if not tracker.plan.silent:
        return ()
    found = [
        r for tag in tags for r in (tag.shares.regions if isinstance(tag, Leaf) else tag.silenced)
    ]
    return tuple(r for r in sorted(tracker.plan.silent) if r in found)


def view_of(tensor: Tensor, tag: Weight, pattern: Pattern) -> View:
    """Return a weight under a pattern, which may name regions that it has nothing to do with."""
    if isinstance(tag, Derived):
        view = tag.views[tuple(r for r in pattern if r in tag.silenced)]
        return view if torch.is_grad_enabled() else View(view.value, (), ())
    value = tensor.detach()
    for region in pattern:
        if region in tag.shares.regions:
            value = value.masked_fill(tag.shares.mask(region, value.device), 0)
    if tag.target is None or not tensor.requires_grad or not torch.is_grad_enabled():
        return View(value, (), ())
    return View(value, (tag.shares,), (tag.target,))


def stand_in(tracker: Tracker, view: View, leaf: bool, region: int | None) -> Tensor:
    """Return the view's value, with a gradient that goes to one region only."""
    for shares, target in zip(view.shares, view.targets, strict=True):
        if region in shares.regions and region is not None:
            if not leaf:
                return target
            if len(shares.regions) == 1:
                return Tie.apply(view.value, target, True)  # type: ignore[no-any-return]
            return tracker.side(PartSite(shares, region), (), [view.value], [target])[0]
    return view.value


def derive(tracker: Tracker, func: Any, call: Call, operands: list[Tensor], in_place: bool) -> Any:
    """Run an op whose operands are weights and constants."""
    looked_up = [(t, tracker.weight_of(t)) for t in operands]
    weights = [(t, tag) for t, tag in looked_up if tag is not None]
    first, touched = origin(weights[0][1]), silenced(tracker, [tag for _, tag in weights])
    recording = torch.is_grad_enabled() and call.name not in DETACHING
    free = recording and any(t.requires_grad and tracker.weight_of(t) is None for t in operands)
    run = repeatable(func, call, in_place)
    results: dict[Pattern, list[tuple[Shares | None, Any]]] = {}
    for pattern in tracker.plan.patterns(touched):
        views = [view_of(t, tag, pattern) for t, tag in weights]
        claims: dict[Any, Shares | None] = {FREE: first.alone[FREE]} if free else {}
        for shares in [shares for view in views if recording for shares in view.shares]:
            for region in shares.regions:
                if region not in claims and region not in pattern:
                    claims[region] = shares.alone.get(region, shares)
        results[pattern] = []
        for region, claim in (claims or {None: None}).items():

            def swap(t: Tensor, views: list[View] = views, region: int | None = region) -> Tensor:
                for (weight, tag), view in zip(weights, views, strict=True):
                    if weight is t:
                        return stand_in(tracker, view, isinstance(tag, Leaf), region)
                return t.detach() if t.requires_grad and region != FREE else t

            results[pattern].append((claim, run(*replaced((call.args, call.kwargs), swap))))

    flat = {p: [(c, tensors_in((out,), {})) for c, out in copies] for p, copies in results.items()}
    shown: list[Tensor] = []
    pending = _pending([tag for _, tag in weights]) if tracker.recomputable else ()
    into = call.input if in_place else None
    for n in range(len(flat[()][0][1])):
        views_n = {p: View.of([(c, outs[n]) for c, outs in copies]) for p, copies in flat.items()}
        shown.append(show(tracker, first, touched, views_n, pending, into))
    if in_place:
        return None if call.name == "setitem_" else call.input
    return replaced(results[()][0][1], lambda _: shown.pop(0))


def _pending(tags: list[Weight]) -> tuple[Shares, ...]:
    """Return the claims that a result would have if gradients were being recorded."""
    found: list[Shares] = []
    for tag in tags:
        if isinstance(tag, Derived):
            found += [*tag.views[()].shares, *tag.pending]
        elif tag.target is not None:
            found += [tag.shares.alone[region] for region in tag.shares.regions]
    return tuple({shares.regions: shares for shares in found}.values())


def show(
    tracker: Tracker,
    first: Shares,
    touched: Pattern,
    views: dict[Pattern, View],
    pending: tuple[Shares, ...] = (),
    into: Tensor | None = None,
) -> Tensor:
    """Return the tensor that the model holds for these views, written `into` another if given."""
    plain = views[()]
    tensor = plain.value.detach()
    if plain.targets:
        tensor = tracker.side(TrapSite(first), (), [tensor], plain.targets[:1])[0]
    if into is not None:
        into.copy_(tensor)
        tensor = into
    tag = None
    pending = pending if tracker.recomputable and tensor.is_floating_point() else ()
    if plain.targets or touched or pending:
        version = -1 if torch.compiler.is_dynamo_compiling() else version_of(tensor)
        tag = Derived(first, touched, views, version, pending)
    tracker.tag(tensor, tag)
    return tensor


def check_aliases(tracker: Tracker, operands: list[Tensor], in_place: bool) -> None:
    """While Dynamo traces, the model holds copies, which a write to an alias would miss."""
    before = tracker.overwritten
    for n, tensor in enumerate(operands if in_place or before else ()):
        tag = tracker.weight_of(tensor)
        if isinstance(tag, Derived):
            memory = traced_version_and_memory(tag.views[()].value)[1]
            if memory in before:
                raise RoutingError(
                    f"A tensor computed from parameter {tag.origin.name!r} was changed in place "
                    "through another view of it. Write that step out of place."
                )
            if in_place and n == 0:
                tracker.overwritten += (memory,)
