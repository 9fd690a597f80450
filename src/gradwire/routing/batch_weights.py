"""One batch's weights by region, looked up for the entries of any tensor."""

from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.parameter_uses.partition import NO_REGION
from gradwire.torch_compat.autograd import backward_id
from gradwire.tracking.deferred_checks import DeferredChecks
from gradwire.tracking.devices import keep_copies, on_one_device
from gradwire.tracking.example_values import ExampleValues, broadcast_values
from gradwire.tracking.owner_map import Shape
from gradwire.tracking.padding import refuse_padding_gradient
from gradwire.tracking.tags import ExampleTag


class BatchWeights:
    """The weights and the silence flags of a batch, by region number. It is never changed.

    Attributes:
        by_example: The weights as lists, which are quicker to read than tensors. It has the regions
            with one weight for each example and no silence, which is the commonest case.
    """

    def __init__(
        self,
        names: list[str],
        weights: dict[int, ExampleValues],
        silence: dict[int, ExampleValues],
        checks: DeferredChecks,
    ) -> None:
        self.names, self.weights, self.silence = names, weights, silence
        self.is_complete = len(weights) == len(names)
        self.by_example: dict[int, list[float]] = {
            region: given.values.tolist()
            for region, given in weights.items()
            if given.values.ndim == 1 and region not in silence
        }
        self._checks = checks
        self._cache: dict[tuple[Any, ...], Tensor] = {}

    def numbers(self) -> dict[int, float]:
        """Return the one weight of each region that treats all examples alike.

        Unless the result is empty, it also has `NO_REGION`, with weight 1.
        """
        found = {}
        for region, given in self.weights.items():
            silent = self.silence[region].values if region in self.silence else None
            if not (given.values.ndim or (silent is not None and silent.ndim)):
                found[region] = 0.0 if silent else float(given.values)
        return found | {NO_REGION: 1.0} if found else {}

    def check_complete(self) -> None:
        """Refuse a batch that leaves a region without weights."""
        if not self.is_complete:
            missing = [name for n, name in enumerate(self.names) if n not in self.weights]
            raise RoutingError(
                f"No weights for region {', '.join(map(repr, missing))}. Give every region its "
                "weights in router.batch(...) or batch.assign(...): 1 to learn from everything, "
                "0 to learn nothing."
            )

    def of(self, region: int, tag: ExampleTag, shape: Shape, reader: str) -> Tensor:
        """Return a region's weight for each entry of a tensor. Silenced entries have weight 0.

        The result broadcasts to `shape`. `reader` names the parameter and the op, for messages.
        """
        if region == NO_REGION:
            return torch.ones((), dtype=torch.bool, device="cpu")
        if tag.examples is None or not tag.is_cacheable():
            return self._look_up(region, tag, shape, reader)
        lengths = [shape[d] for owners in (tag.examples, *tag.tokens) for d in owners.dims]
        key = (region, tag.examples, tag.tokens, len(shape), 0 in shape, *lengths)
        if key not in self._cache:
            self._cache[key] = self._look_up(region, tag, shape, reader)
        return self._cache[key]

    def _look_up(self, region: int, tag: ExampleTag, shape: Shape, reader: str) -> Tensor:
        weights = broadcast_values(self.weights[region], tag, shape, reader, self._checks)
        if region in self.silence:
            silent = broadcast_values(self.silence[region], tag, shape, reader, self._checks)
            weights, silent = on_one_device(weights, silent)
            weights = weights.masked_fill(silent, 0)
        if backward_id() != -1:  # no later op can confirm what the look-up has assumed
            self._checks.check_assumptions(in_backward=True)
        return weights

    def check_padding(self, tag: ExampleTag, grad: Tensor) -> None:
        """Refuse a gradient that an example sends into padding, since padding has no weight."""
        if self._checks.padding_read_by and any(g.values.ndim for g in self.weights.values()):
            refuse_padding_gradient(tag, grad, self._checks)

    def may_teach(self, region: int, tag: ExampleTag, shape: Shape, reader: str) -> Tensor:
        """Return which entries of an op's input may teach a region: by token, if it has tokens."""
        if region == NO_REGION or tag.tokens:
            return self.of(region, tag, shape, reader) != 0
        if (region,) not in self._cache:
            self._cache[region,] = keep_copies(self._teachers(region).clone())
        teachers = ExampleValues(self._cache[region,], 0, "")
        return broadcast_values(teachers, tag, shape, reader, self._checks)

    def is_taught(self, region: int) -> bool:
        """Whether any example teaches a region."""
        return region == NO_REGION or self.count_teachers(region, 1) > 0

    def count_teachers(self, region: int, batch_size: int) -> int:
        """Count the examples that teach a region."""
        if region in self.by_example:
            return len(self.by_example[region]) - self.by_example[region].count(0)
        teachers = self.weights[region].values
        if teachers.ndim == 2 or region in self.silence:
            teachers = self._teachers(region)
        return int(teachers.count_nonzero()) * (1 if teachers.ndim else batch_size)

    def _teachers(self, region: int) -> Tensor:
        """Return whether each example teaches a region at all, or one flag for all of them."""
        weights, silence = self.weights[region], self.silence.get(region)
        teaches = weights.values != 0
        if silence is not None:
            silent = silence.values
            if teaches.ndim == silent.ndim == 2 and silence.sequence != weights.sequence:
                silent = silent.all(1)
            teaches, silent = (t.reshape(-1, 1) if t.ndim < 2 else t for t in (teaches, silent))
            teaches = teaches & ~silent
        teaches = teaches.any(1) if teaches.ndim == 2 else teaches
        return teaches.reshape(()) if teaches.numel() == 1 else teaches
