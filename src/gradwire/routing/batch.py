"""The block in which a forward is routed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from gradwire.core.arguments import brief
from gradwire.core.errors import RoutingError, suggest
from gradwire.core.modules.slots import Slot
from gradwire.core.tensors.entry_mask import EntryMask
from gradwire.engine.attachment import ModelAttachment
from gradwire.engine.block import BatchBlock
from gradwire.engine.eager import EagerEngine
from gradwire.engine.inputs import input_tag, tag_collated
from gradwire.engine.mode import TrackingMode, open_modes
from gradwire.routing.across_ranks import check_same_weights
from gradwire.routing.batch_weights import BatchWeights
from gradwire.routing.user_weights import PerToken, to_host
from gradwire.routing.weighted_sum import WeightedSum, revised_weights
from gradwire.tracking.devices import keep_copies
from gradwire.tracking.example_values import ExampleValues
from gradwire.tracking.state import BatchState
from gradwire.tracking.tags import ExampleTag

Weights = Mapping[str, Any]
"""By region: a number, one for each example (list, array or tensor), or `per_token(...)`."""


class Batch:
    """One batch's weights, as a context manager. Made by `Router.batch`."""

    def __init__(
        self,
        attachment: ModelAttachment,
        names: list[str],
        weights: Weights | None,
        silence: Weights | None,
        count: Callable[[list[int]], None],
    ) -> None:
        self._names = names
        self._state = BatchState(attachment.model)
        self._sequences: list[Tensor] = []  # the inputs named by `per_token(of=...)`
        self._assigned_after: dict[str, int] = {}  # by region: the model's calls before `assign`
        given = self._read({} if weights is None else weights, {} if silence is None else silence)
        self._sum = WeightedSum(self._state, self._checked(*given), count)
        self._block = BatchBlock(attachment, self._sum, "router")
        self._choose_tokens()

    def assign(self, weights: Weights) -> None:
        """Give regions their weights. Inside the block, this may come after the forward.

        The weights are for all of the block's forwards.
        """
        if (mode := self._block.mode) is not None:
            mode.unseen(self._assign, weights)
            mode.unseen(self._tag_sequences, mode)
            self._compare_ranks(mode)
        elif not self._block.was_entered:
            self._assign(weights)
        else:
            raise RoutingError(
                "batch.assign was called after the batch's block had ended. Call it inside the "
                "`with router.batch(...)` block."
            )

    def _assign(self, weights: Weights) -> None:
        old, calls, sizes = self._sum.weights, self._sum.calls, self._state.sizes
        before = sizes.values, list(self._sequences)
        try:
            new = self._read(weights, {})[0]
            again = [self._names[region] for region in sorted(new) if region in old.weights]
            if any(0 < self._assigned_after.get(name, 0) < calls for name in again):
                raise revised_weights(again[0])
            self._sum.set_weights(self._checked(old.weights | new, old.silence))
        except BaseException:
            sizes.values, self._sequences = before
            raise
        self._assigned_after |= dict.fromkeys(weights, calls)
        if again and calls:
            self._sum.revised = again[0]
        if not sizes.inputs:
            self._choose_tokens()

    def _read(self, weights: Weights, silence: Weights) -> list[dict[int, ExampleValues]]:
        """Check and copy what the user gave, and return the weights and the flags by region."""
        names, numbers = self._names, {name: n for n, name in enumerate(self._names)}
        for given in (weights, silence):
            if not isinstance(given, Mapping):
                raise RoutingError(
                    f"Expected a dict from region names to weights, got {type(given).__name__}. "
                    f"The regions are {names}."
                )
            for name in given:
                if not isinstance(name, str) or name not in numbers:
                    raise RoutingError(
                        f"The router has no region {brief(name)}.{suggest(str(name), names)} "
                        f"Its regions are {names}."
                    )
        values = iter(to_host(weights, silence))
        return [
            {
                numbers[name]: ExampleValues(
                    keep_copies(next(values)), self._sequence(w), f"Region {name!r}"
                )
                for name, w in given.items()
            }
            for given in (weights, silence)
        ]

    def _checked(
        self, weights: dict[int, ExampleValues], silence: dict[int, ExampleValues]
    ) -> BatchWeights:
        self._state.sizes.values = (*weights.values(), *silence.values())
        self._state.sizes.check()
        return BatchWeights(self._names, weights, silence, self._state.checks)

    def _choose_tokens(self) -> None:
        """Follow the first input's tokens only if weights or flags need them, or still might."""
        by_token = any(g.values.ndim == 2 and g.sequence == 0 for g in self._state.sizes.values)
        self._state.follows_tokens = by_token or not self._sum.weights.is_complete

    def _sequence(self, weights: Any) -> int:
        """Return which input's tokens some weights are for: 0 is the first. See `OwnerMap`."""
        if not isinstance(weights, PerToken):
            return 0
        state = self._state
        for number, tensor in enumerate(self._sequences, 1):
            if weights.of is tensor:
                return number
        is_first = weights.of is None or any(ref() is weights.of for ref in state.first_inputs)
        if (state.first_inputs or state.has_uses) and not (is_first and state.follows_tokens):
            raise RoutingError(
                "These per-token weights came after a forward that did not follow their tokens. "
                "Give them before the forward; or, for the first input's tokens, leave their "
                "region out of router.batch(...) and assign it afterwards."
            )
        if weights.of is None or is_first:
            return 0
        self._sequences.append(weights.of)
        return len(self._sequences)

    def _tag_sequences(self, mode: TrackingMode) -> None:
        for number, tensor in enumerate(self._sequences, 1):
            tag = input_tag(tensor, self._state.model.batch_dim, number)[0]
            old = mode.tags.get(tensor)
            self._state.sizes.add_tagged(tag)
            self._state.sizes.check()
            if not isinstance(old, ExampleTag) or old.tokens != tag.tokens:
                mode.tags.set(tensor, tag)

    def _compare_ranks(self, mode: TrackingMode) -> None:
        if self._state.model.meshes and self._sum.weights.is_complete:
            mode.unseen(check_same_weights, self._state.model, self._sum.weights)

    def __enter__(self) -> Self:
        mode = self._block.open(self._sum.weights.silence)
        try:
            if self._sequences:
                mode.unseen(self._tag_sequences, mode)
            self._compare_ranks(mode)
        except BaseException:
            self._close()
            raise
        return self

    def _close(self) -> None:
        self._sequences = []
        self._sum.end_block()
        self._block.close()

    def __exit__(self, kind: object, *_: object) -> None:
        self._close()
        if kind is not None:
            return
        self._block.check("its weights did nothing")
        if self._sum.weights.silence:
            self._state.checks.read_now()
        if self._state.has_uses:
            self._sum.weights.check_complete()


def silenced_entries() -> Iterator[tuple[Slot, int, EntryMask]]:
    """Yield what this thread's open batches silence, as `(parameter, region, entries)`."""
    for mode in open_modes():
        if isinstance(mode.eager, EagerEngine) and isinstance(mode.owner, ModelAttachment):
            flags = mode.eager.silence.flags
            for gates in mode.owner.gates if flags else ():
                for region in flags.keys() & gates.partition.regions:
                    yield gates.slot, region, gates.partition.entries(region)


def follow_rows_of(batch: Batch, data: Any) -> None:
    """Tie an open batch's weights to the rows of the tensors in `data`, a trainer's collated batch.

    Code that is not ours runs between here and the model, and may reorder or drop rows.
    """
    mode, state = batch._block.mode, batch._state
    if mode is not None and any(given.values.ndim for given in state.sizes.values):
        mode.unseen(tag_collated, mode.tags, state, data)
