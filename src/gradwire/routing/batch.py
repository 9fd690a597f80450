"""The block in which a forward is routed."""

from collections.abc import Mapping
from typing import Any, Self

from gradwire.core.errors import RoutingError, suggest
from gradwire.core.open_batches import OPEN
from gradwire.routing import marks
from gradwire.routing.boundary import axes_of
from gradwire.routing.plan import REVISED, Plan
from gradwire.routing.setting import Setting
from gradwire.routing.tracker import Tracker
from gradwire.routing.weights import Given, PerToken, to_host

Weights = Mapping[str, Any]
"""By region: a number, one for each example (list, array or tensor), or `per_token(...)`."""


class Batch:
    """One batch's weights, as a context manager. Made by `Router.batch`."""

    def __init__(
        self, setting: Setting, plan: Plan, weights: Weights | None, silence: Weights | None
    ) -> None:
        self._plan = plan
        self._tracker = Tracker(setting, plan, plan.new_ticket(True))
        self._sequences: list[Any] = []
        self._assigned: dict[str, int] = {}  # how many calls came before
        self._used = self._open = False
        self._give({} if weights is None else weights, {} if silence is None else silence)

    def assign(self, weights: Weights) -> None:
        """Give regions their weights. Inside the block, this may come after the forward.

        The weights are for all of the block's forwards.
        """
        if self._used and not self._open:
            raise RoutingError(
                "batch.assign was called after the batch's block had ended. Call it inside the "
                "`with router.batch(...)` block."
            )
        plan = self._plan
        again = [n for n in plan.names if n in weights and plan.names.index(n) in plan.taught]
        if any(0 < self._assigned.get(name, 0) < plan.calls for name in again):
            raise RoutingError(f"Region {again[0]!r} {REVISED}")
        self._give(weights, {})
        self._assigned |= dict.fromkeys(weights, plan.calls)
        plan.revised = again[0] if again and plan.calls else plan.revised

    def _give(self, weights: Weights, silence: Weights) -> None:
        plan, tracker = self._plan, self._tracker
        for given in (weights, silence):
            if not isinstance(given, Mapping):
                raise RoutingError(
                    f"Expected a dict from region names to weights, got {type(given).__name__}. "
                    f"The regions are {plan.names}."
                )
            for name in given:
                if name not in plan.names:
                    raise RoutingError(
                        f"The router has no region {name!r}.{suggest(str(name), plan.names)} "
                        f"Its regions are {plan.names}."
                    )
        before = plan.taught, plan.silent, plan.sizes, list(self._sequences)
        was, tracker.paused = tracker.paused, True
        try:
            values = iter(to_host(weights, silence))
            plan.taught, plan.silent = (
                {
                    **old,
                    **{
                        plan.names.index(n): Given(next(values), self._seq(w))
                        for n, w in new.items()
                    },
                }
                for old, new in ((plan.taught, weights), (plan.silent, silence))
            )
            plan.check_sizes()
            for use in tracker.unchecked or ():
                plan.check(*use)
        except BaseException:
            plan.taught, plan.silent, plan.sizes, self._sequences = before
            raise
        finally:
            tracker.paused = was
        plan.cache.clear()
        plan.ready = False
        if not plan.sizes or not self._open:
            # Following tokens costs time and memory, so it is done only if they may be needed.
            complete = len(plan.taught) == len(plan.names)
            every = (*plan.taught.values(), *plan.silent.values())
            tracker.tokens = not complete or any(g.values.ndim == 2 and g.seq == 0 for g in every)
            tracker.unchecked = None if complete else []
        if self._open:
            self._tag_sequences()

    def _seq(self, weights: Any) -> int:
        """Return the number of the sequence that weights count: 0 is the first input's."""
        if not isinstance(weights, PerToken):
            return 0
        tracker = self._tracker
        for number, tensor in enumerate(self._sequences, 1):
            if weights.of is tensor:
                return number
        started = bool(tracker.first_inputs) or self._plan.recorded
        first = weights.of is None or any(ref() is weights.of for ref in tracker.first_inputs)
        if started and not (first and tracker.tokens):
            raise RoutingError(
                "These per-token weights came after a forward that did not follow their tokens. "
                "Give them before the forward; or, for the first input's tokens, leave their "
                "region out of router.batch(...) and assign it afterwards."
            )
        if first:
            return 0
        self._sequences.append(weights.of)
        return len(self._sequences)

    def _tag_sequences(self) -> None:
        tracker = self._tracker
        with tracker.pause():
            for number, tensor in enumerate(self._sequences, 1):
                rows = axes_of(tensor, tracker.setting.batch_dim, number)[0]
                marks.count(self._plan, rows)
                if tracker.rows_of(tensor) is None or tracker.rows_of(tensor).tokens != rows.tokens:  # type: ignore[union-attr]
                    tracker.tag(tensor, rows)
            self._plan.check_sizes()

    def __enter__(self) -> Self:
        tracker = self._tracker
        if self._used or any(type(s) is Tracker and s.owner is tracker.owner for s in OPEN.batches):
            raise RoutingError(
                "A router's batches cannot be nested or entered twice. End the open one, and call "
                "router.batch(...) anew for each forward."
            )
        tracker.setting.begin_block()
        tracker.setting.excused.clear()
        tracker.open()
        self._used = self._open = True
        try:
            for tensor, tag in list(marks.MARKED.items()) if marks.MARKED else ():
                if tracker.weight_of(tensor) is None:
                    tracker.tag(tensor, tag)
            if self._sequences:
                self._tag_sequences()
        except BaseException:
            self._close()
            raise
        return self

    def _close(self) -> None:
        self._open, self._sequences = False, []
        self._tracker.unchecked = None
        self._tracker.close()

    def __exit__(self, kind: object, *_: object) -> None:
        self._close()
        if kind is None:
            self._plan.check_aligned()
            if self._plan.silent:  # which needs no backward to matter
                self._plan.check_confirmed()
            if refusals := [refusal for cell in self._plan.escaped for refusal in cell]:
                raise RoutingError(refusals[0])
        if kind is None and self._plan.recorded:
            self._plan.check_complete()
            self._plan.check_sizes()
