"""Tensors computed from parameters and constants alone, such as a position embedding.

They have no example axis, so weights cannot apply until they meet data. Until then the
computation runs once for each region, each copy sending its gradient to that region's entries,
and once more for each way of silencing it. The model holds an alias that takes no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import version_of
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


class Source(NamedTuple):
    """What a tensor is a view of: the parent, the tag that it had, and how to take the view."""

    parent: Tensor
    tag: Any
    view: Callable[[Tensor], Tensor]
    detaches: bool
    layout: tuple[Any, ...]
    """The parent's shape and strides."""


class Derived(NamedTuple):
    """The tag of such a tensor. `origin` is one of the parameters that it comes from.

    `pending` is for a reentrant checkpoint's first run: the claims that its second will have.
    """

    origin: Shares
    silenced: Pattern
    views: dict[Pattern, View]
    version: int
    pending: tuple[Shares, ...]
    escapes: tuple[list[str], ...] = ()
    source: Source | None = None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return left_behind(self, protocol)


Weight = Leaf | Derived
_READING = ("item", "tolist", "numpy", "float", "int", "bool")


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
            if not leaf and torch.compiler.is_dynamo_compiling():
                return target  # there `Tie` copies, which would hide that a result is a view
            if not leaf or len(shares.regions) == 1:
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

            args, kwargs = replaced((call.args, call.kwargs), swap)
            results[pattern].append((claim, out := run(args, kwargs)))
            eager = not torch.compiler.is_dynamo_compiling()
            if eager and args and out is args[0] and len(operands) == 1:
                return call.input  # as dropout does in eval

    flat = {p: [(c, tensors_in((out,), {})) for c, out in copies] for p, copies in results.items()}
    shown: list[Tensor] = []
    pending = _pending([tag for _, tag in weights]) if tracker.recomputable else ()
    into = call.input if in_place else None
    for n in range(len(flat[()][0][1])):
        views_n = {p: View.of([(c, outs[n]) for c, outs in copies]) for p, copies in flat.items()}
        shown.append(show(tracker, first, touched, views_n, pending, into))
        if tracker.plan.escaped and isinstance(new := tracker.weight_of(shown[-1]), Derived):
            cells = [c for _, tag in weights if isinstance(tag, Derived) for c in tag.escapes]
            tracker.tag(shown[-1], new._replace(escapes=tuple(cells)))
    if in_place:
        return None if call.name in ("setitem_", "set.data") else call.input
    if not shown and touched and tracker.inside and call.name in _READING:
        return _read(tracker, first, touched, results, call.name)
    return replaced(results[()][0][1], lambda _: shown.pop(0))


def _everywhere(tracker: Tracker, touched: Pattern) -> Pattern:
    """Return the regions that every example silences. A compiled graph cannot know."""
    known = touched if tracker.inside and not torch.compiler.is_dynamo_compiling() else ()
    return tuple([region for region in known if tracker.plan.silent[region].values.all()])


def _read(tracker: Tracker, first: Shares, touched: Pattern, results: Any, op: str) -> Any:
    """Return the Python value that an op read from weights, if all examples agree on it."""
    everywhere = _everywhere(tracker, touched)
    mixed = any(tracker.plan.silent[r].values.any() for r in touched if r not in everywhere)
    values = [copies[0][1] for copies in results.values()]
    if mixed and (op == "numpy" or any(value != values[0] for value in values)):
        raise RoutingError(
            f"Parameter {first.name!r} is silenced for some examples, so {tracker.place(op)} "
            "cannot read one value from it. Keep it a tensor, with detach()."
        )
    return results[everywhere][0][1]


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
    tensor = views.get(_everywhere(tracker, touched), plain).value.detach()
    if plain.targets:
        tensor = tracker.side(TrapSite(first), (), [tensor], plain.targets[:1])[0]
    if into is not None:
        into.copy_(tensor)
        tensor = into
        if not torch.compiler.is_dynamo_compiling() and not _everywhere(tracker, touched):
            views = {**views, (): plain._replace(value=into.detach())}  # so writes reach both
    tag = None
    pending = pending if tracker.recomputable and tensor.is_floating_point() else ()
    if plain.targets or touched or pending:
        version = -1 if torch.compiler.is_dynamo_compiling() else version_of(tensor)
        tag = Derived(first, touched, views, version, pending)
    tracker.tag(tensor, tag)
    return tensor
