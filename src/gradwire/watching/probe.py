"""Stand on a watched module's edges, and show the recorder what crosses them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.calls import Depth, Proceed
from gradwire.core.private.aliasing import transforming
from gradwire.edges.boundary import cross
from gradwire.edges.nests import Key
from gradwire.edges.nodes import edge
from gradwire.edges.station import Run, Station
from gradwire.edges.visit import Visit, each_once
from gradwire.watching import traced
from gradwire.watching.layers import Member
from gradwire.watching.recorder import Recorder
from gradwire.watching.sightings import Side


class Probe(Station):
    """Sits outside all rules, as a capture does."""

    def __init__(self, member: Member, recorder: Recorder) -> None:
        super().__init__(member.layer.name, member.module, Depth.CAPTURE)
        self.member, self.recorder = member, recorder
        self.key = traced.key_for(self)

    def plan(self) -> Any:
        return self.recorder.wants_forward() or None

    def perform(
        self, plan: Any, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if run is Run.SPARE or transforming():
            return proceed(args, kwargs)
        if not torch.is_grad_enabled() and run is not Run.EARLY:
            self.recorder.ledger.called.add(self.member.layer.index)
            return proceed(args, kwargs)
        self.recorder.call(self.member, first_run=run is not Run.LATE)
        return cross(_Look(self, run), proceed, args, kwargs)

    def trace(self, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Not conditional on `every`: a checkpoint's recomputation must meet the same graph.
        if not torch.is_grad_enabled():
            return proceed(args, kwargs)
        return traced.cross(self.key, proceed, args, kwargs)


class _Look(Visit):
    strict = False

    def __init__(self, probe: Probe, run: Run) -> None:
        self.label, self.member, self.recorder = probe.label, probe.member, probe.recorder
        self.run = run

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        # Later arguments are often masks, which hold infinities on purpose.
        return self._edges(keys, tensors, tensors[:1], Side.INPUT, Side.GRAD_INPUT)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._edges(keys, tensors, tensors, Side.OUTPUT, Side.GRAD_OUTPUT)

    def _edges(
        self, keys: list[Key], tensors: list[Tensor], values: list[Tensor], side: Side, back: Side
    ) -> Sequence[Tensor]:
        if self.run is not Run.LATE:
            self.recorder.values(self.member, side, values)
        if self.run is Run.EARLY:
            return tensors
        take = functools.partial(self.recorder.gradient, self.member, back)
        return each_once(
            keys, tensors, lambda _, t: edge(t, take, observes=True) if t.requires_grad else t
        )
