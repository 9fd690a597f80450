"""Rules, captures and tensor hooks on a weight, whose gradient the regions share."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import Identity as Step
from gradwire.ops import Call
from gradwire.routing.derived import Derived, Pattern, View, show, stand_in
from gradwire.routing.gates import Leaf
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.side import Tie
from gradwire.routing.sites import TrapSite

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


def _with_whole(view: View, first: Shares) -> View:
    """Add, if it is missing, the copy that gets the whole gradient."""
    if not view.targets or any(shares.regions == (FREE,) for shares in view.shares):
        return view
    whole = Tie.apply(view.value, view.targets[0], False)
    return View(view.value, (*view.shares, first.alone[FREE]), (*view.targets, whole))


def step_across(tracker: Tracker, tensors: Sequence[Tensor], step: Step) -> list[Tensor]:
    """Apply a step that changes only gradients to tensors of which some are weights."""
    tags = [tracker.weight_of(t) for t in tensors]
    given = list(tensors)
    views: dict[int, dict[Pattern, View]] = {}
    for n, tag in enumerate(tags):
        if isinstance(tag, Leaf) and tag.target is not None:
            given[n] = Tie.apply(tensors[n].detach(), tag.target, True)
        elif isinstance(tag, Derived):
            views[n] = {p: _with_whole(view, tag.origin) for p, view in tag.views.items()}
            given[n] = stand_in(tracker, views[n][()], False, FREE)
    crossed = list(step(given, True))
    for n, tag in enumerate(tags):
        if isinstance(tag, Leaf):
            alias = crossed[n] if crossed[n].requires_grad else None
            if alias is not None:
                crossed[n] = tracker.side(TrapSite(tag.shares), (), [alias.detach()], [alias])[0]
            tracker.tag(crossed[n], Leaf(tag.shares, alias) if torch.is_grad_enabled() else tag)
        elif isinstance(tag, Derived):
            after = {}
            for pattern, view in views[n].items():
                copies: list[tuple[Shares | None, Tensor]] = []
                for shares, target in zip(view.shares, view.targets, strict=True):
                    others = [target if m == n else t.detach() for m, t in enumerate(tensors)]
                    whole = not pattern and shares.regions == (FREE,)
                    copies.append((shares, crossed[n] if whole else step(others, False)[n]))
                after[pattern] = View.of(copies) if copies else view
            crossed[n] = show(tracker, tag.origin, tag.silenced, after, tag.pending)
    return crossed


def hook_whole(tracker: Tracker, call: Call, tag: Derived) -> Any:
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

    whole = [shares.regions for shares in view.shares].index((FREE,))
    handle = view.targets[whole].register_hook(observe)
    return None if hook is retain else handle
