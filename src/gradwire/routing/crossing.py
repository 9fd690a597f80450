"""Take tensors computed from parameters alone into and out of a reentrant checkpoint.

Gradients cross such a checkpoint through its arguments and results only, so each region's
stand-in travels as a further one. T5 hands its position bias from block to block this way.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import OPEN
from gradwire.core.private.reentrant import Apply
from gradwire.routing.derived import Derived, Pattern, View, show
from gradwire.routing.follow.rows import CONSTANT
from gradwire.routing.gates import Leaf
from gradwire.routing.shares import FREE, Shares
from gradwire.routing.tracker import Tracker


class _Layout(NamedTuple):
    """One weight among the values: a stand-in for each pattern and claim follows them."""

    place: int
    origin: Shares
    silenced: Pattern
    patterns: tuple[Pattern, ...]
    claims: tuple[Shares, ...]


def _layouts(tracker: Tracker, values: tuple[Any, ...]) -> list[_Layout]:
    layouts = []
    for n, tag in enumerate(map(tracker.weight_of, values)):
        if isinstance(tag, Derived):
            claims = (tag.origin.alone[FREE], *tag.views[()].shares, *tag.pending)
            once = {shares.regions: shares for shares in claims}
            layouts.append(_Layout(n, tag.origin, tag.silenced, (*tag.views,), (*once.values(),)))
    return layouts


def _unfolded(tracker: Tracker, values: tuple[Any, ...], layouts: list[_Layout]) -> tuple[Any, ...]:
    found = list(values)
    with tracker.pause():
        for layout in layouts:
            value = values[layout.place]
            tag, found[layout.place] = tracker.weight_of(value), None
            for pattern in layout.patterns:
                # A recomputation may show that the value takes no routed gradient after all.
                plain = View(value.detach(), (layout.origin.alone[FREE],), (value,))
                view = tag.views[pattern] if isinstance(tag, Derived) else plain
                targets = {s.regions: t for s, t in zip(view.shares, view.targets, strict=True)}
                found += [targets.pop(s.regions, view.value.detach()) for s in layout.claims]
                if targets:
                    raise RoutingError(
                        f"A tensor computed from parameter {layout.origin.name!r} depends on other "
                        "parameters when its checkpoint is recomputed. Pass use_reentrant=False."
                    )
    return tuple(found)


def _folded(tracker: Tracker, values: tuple[Any, ...], layouts: list[_Layout]) -> tuple[Any, ...]:
    count = len(values) - sum(len(layout.patterns) * len(layout.claims) for layout in layouts)
    found, extra = list(values[:count]), iter(values[count:])
    with tracker.pause():
        for layout in layouts:
            views = {pattern: _view(layout.claims, extra) for pattern in layout.patterns}
            found[layout.place] = show(
                tracker, layout.origin, layout.silenced, views, layout.claims
            )
    return tuple(found)


def _view(claims: tuple[Shares, ...], extra: Iterator[Tensor]) -> View:
    return View.of([(shares, next(extra)) for shares in claims])


def _active() -> list[Any]:
    return [scope for scope in OPEN.batches if not scope.paused]


def cross(apply: Apply, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run a reentrant checkpoint."""
    scopes = _active()
    if len(scopes) != 1 or not torch.is_grad_enabled():
        return apply(function, args)
    tracker = scopes[0]
    # A parameter as an argument would get its gradient without passing its gate.
    args = tuple(a.view_as(a) if isinstance(getattr(a, tracker.key, 0), Leaf) else a for a in args)
    if not isinstance(tracker, Tracker):
        return apply(function, args)
    entering = _layouts(tracker, args)
    leaving: list[_Layout] = []
    single: list[bool] = []

    def run(*given: Any) -> Any:
        (inner,) = _active()  # in a recomputation, the tracker's twin
        out = function(*_folded(inner, given, entering))
        results = out if isinstance(out, tuple) else (out,)
        if not single:
            single.append(results is not out)
            leaving.extend(_layouts(inner, results))
        return _unfolded(inner, results, leaving) if leaving else out

    out = apply(run, _unfolded(tracker, args, entering))
    results = _folded(tracker, out if isinstance(out, tuple) else (out,), leaving)
    for result in results:  # a constant's graph now leads to routed uses, and must not be searched
        if isinstance(result, Tensor) and getattr(result, tracker.key, None) is None:
            tracker.tag(result, CONSTANT)
    if not leaving:
        return out
    return results[0] if single[0] else results
