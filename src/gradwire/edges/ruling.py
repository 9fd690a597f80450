"""The station that puts a module's `inputs`, `outputs` and `params` rules on each call."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError, GradwireWarning
from gradwire.core.private.aliasing import after_backward, keeps_graph, transforming
from gradwire.core.private.tracing import also_while_tracing
from gradwire.edges.attachment import Entry
from gradwire.edges.boundary import cross
from gradwire.edges.chain import Chain
from gradwire.edges.copies import effect
from gradwire.edges.labels import Label, Place, where
from gradwire.edges.nests import Key, index_of, is_opaque
from gradwire.edges.nodes import Back, edge
from gradwire.edges.params import ParameterEdges
from gradwire.edges.station import TRACED, Run, Shared, is_taping
from gradwire.edges.visit import Visit, each_once, is_differentiable, needs_gradient


class Rules(Entry):
    """One `rewrite` on one module."""

    def __init__(self, name: str, module: nn.Module, chains: dict[str, Chain]) -> None:
        super().__init__(name, module)
        self.chains = chains


class Plan:
    """The rules of one forward's call, and what they came to on each edge."""

    def __init__(self, entries: tuple[Rules, ...]) -> None:
        self.entries = entries
        self.backs: dict[tuple[str, Key], Back | None] = {}
        self.firsts: dict[str, list[int]] = {}
        self.sides = [side for entry in entries for side in entry.chains]

    def back(self, side: str, key: Key, value: Tensor) -> Back | None:
        """Return an edge's backward. Factories are asked once, however often the call reruns."""
        tracing = torch.compiler.is_dynamo_compiling()
        if not tracing and (side, key) in self.backs:
            return self.backs[side, key]
        parts, per_call = [], False
        for entry in self.entries:
            if (chain := entry.chains.get(side)) is not None:
                place = (entry.label, side, key)
                if (part := chain.bind(place, value)) is not None:
                    parts.append(part)
                    per_call = per_call or chain.per_call
        back = None if not parts else parts[0] if len(parts) == 1 else _in_order(parts)
        if not tracing:
            if back is not None and per_call and not transforming():
                back = UntilBackward(back, place)
            self.backs[side, key] = back
        return back

    def edges(self, side: str, run: Run, keys: list[Key], tensors: list[Tensor]) -> list[Tensor]:
        """Put an edge on each distinct tensor that needs a gradient."""
        if run is Run.EARLY:
            self.firsts[side] = firsts = [index_of(tensor, tensors) for tensor in tensors]
            for at, tensor in enumerate(tensors):
                if firsts[at] == at and is_differentiable(tensor):
                    self.back(side, keys[at], tensor)
            return tensors
        if len(tensors) == 1:
            alias = self._edge(side, keys[0], tensors[0])
            return tensors if alias is tensors[0] else [alias]
        if run is Run.LATE and len(self.firsts.get(side, ())) == len(tensors):
            # The checkpoint has made several tensors of one that was passed several times.
            tensors = [tensors[first] for first in self.firsts[side]]
        return each_once(keys, tensors, functools.partial(self._edge, side))

    def _edge(self, side: str, key: Key, tensor: Tensor) -> Tensor:
        back = self.back(side, key, tensor) if needs_gradient(tensor) else None
        return tensor if back is None else edge(tensor, back)


def _in_order(parts: list[Back]) -> Back:
    def back(grad: Tensor) -> Tensor:
        for part in parts:
            grad = part(grad)
        return grad

    return back


class UntilBackward:
    """Lets go of what a factory's rule holds when autograd lets go of saved tensors."""

    def __init__(self, back: Back, place: Place) -> None:
        self.back: Back | None = back
        self.place = place

    def __call__(self, grad: Tensor) -> Tensor:
        if self.back is None:
            raise GradwireError(
                f"A second backward reached the rule on {where(self.place)}, which the first one "
                "freed. Pass retain_graph=True to the first."
            )
        if not keeps_graph():
            after_backward(self.release)  # routing may call a rule once for each region
        return self.back(grad)

    def release(self) -> None:
        self.back = None


class RuleStation(Shared):
    """Runs every `rewrite` of one module."""

    def __init__(self, name: str, module: nn.Module, depth: int) -> None:
        super().__init__(name, module, depth)
        self._constant: Plan | None = None
        self.in_graph = False
        """Set by each run of a compiled graph that holds these rules."""
        TRACED.add(self)

    def as_now(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a context in which a graph finds the rules and their settings as they are now."""
        rules = [r for entry in self.entries for c in entry.chains.values() for r in c.refillable]
        settings = [(rule, rule.bound().settings) for rule in rules]
        return functools.partial(self._as_then, self.entries, settings)

    @contextmanager
    def _as_then(self, entries: tuple[Rules, ...], settings: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            self.hold()
            stack.callback(self.release)
            swaps = [(self, "entries", entries), *((r, "settings", s) for r, s in settings)]
            for owner, name, value in swaps:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def plan(self) -> Plan:
        entries, plan = self.entries, self._constant
        if plan is not None and plan.entries is entries and not is_taping():
            return plan
        for entry in entries:
            entry.ran = True
        plan = Plan(entries)
        if not is_taping() and all(c.constant for e in entries for c in e.chains.values()):
            self._constant = plan
        return plan

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        effect(_mark, self)
        also_while_tracing(_mark, self)
        return self.perform(Plan(self.entries), Run.ONLY, proceed, args, kwargs)

    def perform(
        self, plan: Plan, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if run is not Run.EARLY and not torch.is_grad_enabled():
            return proceed(args, kwargs)
        if "params" in plan.sides:
            back_for = functools.partial(plan.back, "params")
            edges = ParameterEdges(self.module, self.label, back_for, run is Run.EARLY)
            proceed = functools.partial(edges.around, proceed)
        return cross(_Ruled(self.label, plan, run), proceed, args, kwargs)


def _mark(station: RuleStation) -> None:
    station.in_graph = True
    for entry in station.entries:
        entry.ran = True


class _Ruled(Visit):
    def __init__(self, label: Label, plan: Plan, run: Run) -> None:
        self.label, self.plan, self.run = label, plan, run

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        if "inputs" not in self.plan.sides:
            return tensors
        if not tensors:
            warn_of_opaque(self.label, "inputs", [*args, *kwargs.values()])
        return self.plan.edges("inputs", self.run, keys, tensors)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        if "outputs" not in self.plan.sides:
            return tensors
        if not tensors:
            warn_of_opaque(self.label, "outputs", [output])
        return self.plan.edges("outputs", self.run, keys, tensors)


def warn_of_opaque(label: Label, side: str, values: list[Any]) -> None:
    """Warn if a side has no tensors but those that an unknown object may hold."""
    for value in values:
        if is_opaque(value):
            warnings.warn(
                f"The {side} rule on {label} found no tensor: gradwire does not look inside a "
                f"{type(value).__name__}. Put the rule on the module that makes the tensor, or use "
                "gw.tap.",
                GradwireWarning,
                stacklevel=2,
            )
