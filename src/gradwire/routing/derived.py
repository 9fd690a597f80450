"""Tensors computed from parameters and constants alone, such as a position embedding.

They have no example axis, so weights cannot apply until they meet data. Until then the
computation runs once for each region, each copy sending its gradient to that region's entries,
and once more for each way of silencing it. The model holds an alias that takes no gradient.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.passage import Step
from gradwire.core.private.dispatch import version_of
from gradwire.core.private.tracing import traced_version_and_memory
from gradwire.ops import Call
from gradwire.ops.norms import RUNNING
from gradwire.routing.follow import RULES
from gradwire.routing.follow.pointwise import DETACHING, RANDOM
from gradwire.routing.follow.rows import left_behind, replaced, tensors_in
from gradwire.routing.gates import Leaf
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.side import Tie
from gradwire.routing.sites import Conditions, PartSite, TrapSite, functional

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker

Pattern = tuple[int, ...]
"""The regions that are silenced."""


class View(NamedTuple):
    """A weight under one pattern: its value, and the tensors that take its gradient."""

    value: Tensor
    shares: tuple[Shares, ...]
    targets: tuple[Tensor, ...]


class Derived(NamedTuple):
    """The tag of such a tensor. `origin` is one of the parameters that it comes from."""

    origin: Shares
    silenced: Pattern
    views: dict[Pattern, View]
    version: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return left_behind(self, protocol)


Weight = Leaf | Derived


def origin(tag: Weight) -> Shares:
    """Return a parameter that the weight comes from."""
    return tag.shares if isinstance(tag, Leaf) else tag.origin


def silenced(tracker: "Tracker", tags: Sequence[Weight]) -> Pattern:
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


def _stand_in(tracker: "Tracker", view: View, leaf: bool, region: int | None) -> Tensor:
    """Return the view's value, with a gradient that goes to one region only."""
    for shares, target in zip(view.shares, view.targets, strict=True):
        if region in shares.regions and region is not None:
            if not leaf:
                return target
            if len(shares.regions) == 1:
                return Tie.apply(view.value, target, True)  # type: ignore[no-any-return]
            return tracker.side(PartSite(shares, region), (), [view.value], [target])[0]
    return view.value


def _noise_first(func: Any) -> Callable[..., Any]:
    """Draw a dropout mask once for all the copies."""
    noise: list[Tensor] = []

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not noise:
            noise.append(func(torch.ones_like(x), *args, **kwargs))
        return x * noise[0]

    return run


def _repeatable(func: Any, call: Call, in_place: bool) -> Callable[[Any, Any], Any]:
    """Return a way to run the op several times with the same draws and one set of side effects."""
    name = call.name.removesuffix("_")
    if name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout") and call.args:
        func, in_place, name = _noise_first(func), False, "mul"
    unknown = name not in RULES and not torch.compiler.is_dynamo_compiling()
    drawing = name in RANDOM and (
        name != "scaled_dot_product_attention" or call.get(4, "dropout_p")
    )
    device = tensors_in(call.args, call.kwargs)[0].device
    conditions = Conditions.now(device, bool(unknown or drawing))
    stats = 1 if name.startswith("F.") else 3
    buffers = (
        [call.get(stats, "running_mean"), call.get(stats + 1, "running_var")]
        if name in RUNNING
        else []
    )
    runs: list[bool] = []

    def run(args: Any, kwargs: Any) -> Any:
        if runs:
            conditions.rewind()
            if buffers:
                args, kwargs = replaced(
                    (args, kwargs), lambda t: t.clone() if any(t is b for b in buffers) else t
                )
        runs.append(True)
        return functional(func, in_place, args, kwargs)

    return run


def derive(
    tracker: "Tracker", func: Any, call: Call, operands: list[Tensor], in_place: bool
) -> Any:
    """Run an op whose operands are weights and constants."""
    looked_up = [(t, tracker.weight_of(t)) for t in operands]
    weights = [(t, tag) for t, tag in looked_up if tag is not None]
    first, touched = origin(weights[0][1]), silenced(tracker, [tag for _, tag in weights])
    recording = torch.is_grad_enabled() and call.name not in DETACHING
    free = recording and any(t.requires_grad and tracker.weight_of(t) is None for t in operands)
    run = _repeatable(func, call, in_place)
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
                        return _stand_in(tracker, view, isinstance(tag, Leaf), region)
                return t.detach() if t.requires_grad and region != FREE else t

            results[pattern].append((claim, run(*replaced((call.args, call.kwargs), swap))))

    flat = {p: [(c, tensors_in((out,), {})) for c, out in copies] for p, copies in results.items()}
    shown: list[Tensor] = []
    for n in range(len(flat[()][0][1])):
        views_n = {p: _view([(c, outs[n]) for c, outs in copies]) for p, copies in flat.items()}
        shown.append(show(tracker, first, touched, views_n, call.input if in_place else None))
    if in_place:
        return None if call.name == "setitem_" else call.input
    return replaced(results[()][0][1], lambda _: shown.pop(0))


def _view(copies: list[tuple[Shares | None, Tensor]]) -> View:
    live = [(claim, t) for claim, t in copies if claim is not None and t.requires_grad]
    return View(copies[0][1].detach(), tuple(c for c, _ in live), tuple(t for _, t in live))


def show(
    tracker: "Tracker",
    first: Shares,
    touched: Pattern,
    views: dict[Pattern, View],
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
    if plain.targets or touched:
        version = -1 if torch.compiler.is_dynamo_compiling() else version_of(tensor)
        tag = Derived(first, touched, views, version)
    tracker.tag(tensor, tag)
    return tensor


def check_aliases(tracker: "Tracker", operands: list[Tensor], in_place: bool) -> None:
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


def _with_whole(view: View, first: Shares) -> View:
    """Add, if it is missing, the copy that gets the whole gradient."""
    if not view.targets or any(shares.regions == (FREE,) for shares in view.shares):
        return view
    whole = Tie.apply(view.value, view.targets[0], False)
    return View(view.value, (*view.shares, first.alone[FREE]), (*view.targets, whole))


def step_across(tracker: "Tracker", tensors: Sequence[Tensor], step: Step) -> list[Tensor]:
    """Apply a step that changes only gradients to tensors of which some are weights."""
    tags = [tracker.weight_of(t) for t in tensors]
    given = list(tensors)
    views: dict[int, dict[Pattern, View]] = {}
    for n, tag in enumerate(tags):
        if isinstance(tag, Leaf) and tag.target is not None:
            given[n] = Tie.apply(tensors[n].detach(), tag.target, True)
        elif isinstance(tag, Derived):
            views[n] = {p: _with_whole(view, tag.origin) for p, view in tag.views.items()}
            given[n] = _stand_in(tracker, views[n][()], False, FREE)
    crossed = list(step(given, True))
    for n, tag in enumerate(tags):
        if isinstance(tag, Leaf):
            alias = crossed[n] if crossed[n].requires_grad else None
            if alias is not None:
                crossed[n] = tracker.side(TrapSite(tag.shares), (), [alias.detach()], [alias])[0]
            tracker.tag(crossed[n], Leaf(tag.shares, alias))
        elif isinstance(tag, Derived):
            after = {}
            for pattern, view in views[n].items():
                copies: list[tuple[Shares | None, Tensor]] = []
                for shares, target in zip(view.shares, view.targets, strict=True):
                    others = [target if m == n else t.detach() for m, t in enumerate(tensors)]
                    whole = not pattern and shares.regions == (FREE,)
                    copies.append((shares, crossed[n] if whole else step(others, False)[n]))
                after[pattern] = _view(copies) if copies else view
            crossed[n] = show(tracker, tag.origin, tag.silenced, after)
    return crossed


def hook_whole(tracker: "Tracker", call: Call, tag: Derived) -> Any:
    """Do a `register_hook` or `retain_grad` where the whole gradient arrives."""
    tensor, weak = call.input, weakref.ref(call.input)

    def retain(grad: Tensor) -> None:
        if (shown := weak()) is not None:
            with warnings.catch_warnings(action="ignore"):  # of reading a non-leaf's gradient
                shown.grad = grad.clone() if shown.grad is None else shown.grad + grad

    hook = call.get(1, "hook", retain)
    view = _with_whole(tag.views[()], tag.origin)
    tracker.tag(tensor, tag._replace(views={**tag.views, (): view}))
    name = tag.origin.name

    def observe(grad: Tensor) -> None:
        result = None if grad is None else hook(grad)
        if result is not None and result is not grad:
            raise RoutingError(
                f"A tensor hook changed the gradient of a tensor computed from parameter {name!r} "
                "alone, which each region gets a share of. Use gw.tap or gw.rewrite for that."
            )

    handle = _stand_in(tracker, view, False, FREE).register_hook(observe)
    return None if hook is retain else handle
