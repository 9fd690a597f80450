"""Record a parameter's use in the autograd graph. One subclass serves eager code, one Dynamo."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.parameter_uses import nodes, traced_nodes
from gradwire.parameter_uses.derived.tags import DerivedTag, TrackedTag, Variant
from gradwire.parameter_uses.gates import ParameterTag
from gradwire.parameter_uses.one_number import PlainGradient
from gradwire.parameter_uses.partition import NO_REGION, Partition
from gradwire.parameter_uses.reduction import NodeRecord, RowReduction, describe_use
from gradwire.parameter_uses.silence import Silence
from gradwire.tracking.example_values import assume_guesses
from gradwire.tracking.owner_map import Shape
from gradwire.tracking.tags import ExampleTag
from gradwire.tracking.tracker import ExampleTracker


class UseResult(NamedTuple):
    """An op's tagged result.

    `repeat(recorder, func, args, kwargs)` does a later call that has the same signature, with less
    work. It does not tag the result. It is valid only if the tracked operands are parameters.
    """

    out: Any
    repeat: Callable[..., Tensor] | None = None


class UseRecorder(ABC):
    """What every kind of use needs: the tracker, the silence flags and the nodes."""

    def __init__(self, tracker: ExampleTracker, silence: Silence) -> None:
        self.tracker, self.silence = tracker, silence

    def tracked_tag(self, value: Any) -> TrackedTag | None:
        """Return an argument's tag if it is a tracked parameter, or is derived from one."""
        tag = self.tracker.tags.get(value)
        return tag if isinstance(tag, (ParameterTag, DerivedTag)) else None

    def accept(
        self, op: str, tag: ExampleTag, shape: Shape, partitions: Sequence[Partition]
    ) -> ExampleTag:
        """Refuse a use whose rows cannot be told apart, or return the tag of its result."""
        tracker = self.tracker
        in_regions = in_a_region(partitions)
        if not in_regions:
            # A guess that silence relies on must not be dropped before it is confirmed.
            is_relied_on = bool(tag.guesses and self.silence.flags)
            reaches = is_relied_on or tracker.forward.in_reentrant_checkpoint
            return tag.reaching(True) if reaches else tag
        if tag.examples is not None:
            if tag.fault is not None and not tracker.batch.model.allow_mixing:
                if self.needs_owners(in_regions):
                    raise RoutingError(
                        f"{describe_use(in_regions[0], op)} cannot be routed: {tag.fault}. "
                        + tracker.batch.advice(tag.fault)
                    )
                tracker.note_tolerated(tag.fault)
            if tag.examples.ids is not None:
                tag = tag._replace(examples=tracker.fill_gaps(tag.examples, shape))
        tag = self.tracker.tags.canonical(tag.reaching(True))
        self.note_use(op, tag, shape, in_regions)
        return tag

    def note_use(
        self, op: str, tag: ExampleTag, shape: Shape, partitions: Sequence[Partition]
    ) -> None:
        """Do the part of `accept` that each batch needs anew."""
        self.tracker.batch.has_uses = True
        if tag.guesses:
            assume_guesses(self.tracker.batch.checks, tag, for_gradients=True)

    def needs_owners(self, partitions: Sequence[Partition]) -> bool:
        """Whether a use of these partitions may tell examples apart."""
        return self.tracker.batch.needs_owners

    def plain_values(
        self, variants: Sequence[Variant], always: bool = False
    ) -> list[Tensor] | None:
        """Return an op's operands with autograd's own path to their targets; see `one_number.py`.

        Return `None` if they need owners; or, unless `always`, if they learn nothing anyway.
        """
        return None  # a compiled graph does not depend on the weights

    def after_the_op(self, targets: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return aliases of `targets` that get their gradients after the next op's backward.

        That backward reads the weights, which an optimizer that steps in a gradient hook changes.
        """
        return targets  # a compiled graph delivers all its gradients at its end

    @abstractmethod
    def attach(
        self,
        record: NodeRecord,
        saved: tuple[Tensor, ...],
        results: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Return aliases of `results`, whose gradients also give `targets` what `record` says."""

    @abstractmethod
    def redirect(self, value: Tensor, target: Tensor, passes: bool = True) -> Tensor:
        """See `nodes.redirect`."""


def in_a_region(partitions: Sequence[Partition]) -> list[Partition]:
    """Leave out the copies that get the whole gradient, for which rows need no owners."""
    return [partition for partition in partitions if partition.regions != (NO_REGION,)]


class EagerUseRecorder(UseRecorder):
    """Records uses in eager code."""

    def __init__(self, tracker: ExampleTracker, silence: Silence, reduction: RowReduction) -> None:
        super().__init__(tracker, silence)
        self._reduction = reduction

    def note_use(
        self, op: str, tag: ExampleTag, shape: Shape, partitions: Sequence[Partition]
    ) -> None:
        batch = self.tracker.batch
        batch.has_uses = True
        if tag.guesses and self.needs_owners(partitions):
            assume_guesses(batch.checks, tag, for_gradients=True)
        elif tag.guesses:
            batch.unused_guesses.append(tag)
        self._reduction.check_use(op, tag, shape, partitions)

    def needs_owners(self, partitions: Sequence[Partition]) -> bool:
        return not self._reduction.has_numbers_for(partitions)

    def plain_values(
        self, variants: Sequence[Variant], always: bool = False
    ) -> list[Tensor] | None:
        partitions = [partition for variant in variants for partition in variant.partitions]
        if self.needs_owners(partitions):
            return None
        if not (always or any(self._reduction.numbers[r] for p in partitions for r in p.regions)):
            return None
        return [
            self.attach(PlainGradient(own), (), (value,), targets)[0] if targets else value
            for value, own, targets in variants
        ]

    def after_the_op(self, targets: Sequence[Tensor]) -> Sequence[Tensor]:
        # Of the nodes that are ready, the engine runs the newest first.
        return [target[...] for target in targets]

    def attach(
        self,
        record: NodeRecord,
        saved: tuple[Tensor, ...],
        results: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        use = (record, self._reduction, saved, len(results))
        return nodes.apply_use_node(use, *results, *targets)  # type: ignore[no-any-return]

    def redirect(self, value: Tensor, target: Tensor, passes: bool = True) -> Tensor:
        return nodes.redirect(value, target, passes)


class TracedUseRecorder(UseRecorder):
    """Records uses in a graph that Dynamo is tracing, which knows the strategy only by number."""

    def __init__(self, tracker: ExampleTracker, silence: Silence, reduction_number: Tensor) -> None:
        super().__init__(tracker, silence)
        self._reduction_number = reduction_number

    def attach(
        self,
        record: NodeRecord,
        saved: tuple[Tensor, ...],
        results: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        self.tracker.batch.has_compiled_uses = True
        number = self._reduction_number
        return traced_nodes.apply_use_node(record, number, saved, results, targets)  # type: ignore[no-any-return]

    def redirect(self, value: Tensor, target: Tensor, passes: bool = True) -> Tensor:
        return traced_nodes.redirect(value, target, passes)
