"""Routing's strategy: each region's gradient is a weighted sum over the rows."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.parameter_uses.partition import NO_REGION, Partition
from gradwire.parameter_uses.reduction import (
    BroadcastUse,
    Grads,
    KernelUse,
    RecomputedUse,
    RowReduction,
    describe_use,
)
from gradwire.parameter_uses.replay import with_stand_ins
from gradwire.routing.batch_weights import BatchWeights
from gradwire.routing.layer_gradients import LayerGradients
from gradwire.routing.row_selection import EntryWeights
from gradwire.routing.row_weights import RowWeights
from gradwire.tracking.example_values import ExampleValues, assume_guesses
from gradwire.tracking.owner_map import Shape
from gradwire.tracking.row_index import RowIndex
from gradwire.tracking.state import BatchState
from gradwire.tracking.tags import ExampleTag

_PendingCheck = tuple[str, ExampleTag, Shape, Partition]


def revised_weights(name: str) -> RoutingError:
    """Return the error for a region that got different weights for two forwards of a batch."""
    return RoutingError(
        f"Region {name!r} was given new weights between two forwards, but a batch has one set for "
        "all of its forwards. Use one router.batch(...) for each."
    )


class WeightedSum(RowReduction):
    """Reduces rows with one batch's weights, which may still be assigned after the forward.

    `count` is told, by region, how many more examples have taught it.

    Attributes:
        calls: How many outermost calls of the model the batch has seen.
        revised: A region whose weights were replaced after a call, if any. No call may follow.
    """

    def __init__(
        self, batch: BatchState, weights: BatchWeights, count: Callable[[list[int]], None]
    ) -> None:
        self.batch, self._count = batch, count
        self.calls, self.revised = 0, ""
        self._counted = [0] * len(weights.names)
        self._pending: list[_PendingCheck] = []
        self.set_weights(weights)

    def set_weights(self, weights: BatchWeights) -> None:
        """Replace the weights. Raise if an op that has already run cannot take the new ones."""
        for use in self._pending:
            _check(weights, *use)
        numbers, batch = weights.numbers(), self.batch
        if not (self.calls or batch.has_uses):
            self._set_numbers(numbers, len(weights.names))
            self.uniform_in_forward = numbers
        elif changed := [
            r for r, number in self.uniform_weights.items() if numbers.get(r) != number
        ]:
            if batch.tolerated:
                raise RoutingError(
                    f"Region {weights.names[changed[0]]!r} had one number for a weight, and the "
                    f"forward relied on that: {batch.tolerated}. Give its weights before the "
                    "forward."
                )
            self._set_numbers({}, len(weights.names))
            for tag in batch.unused_guesses:
                assume_guesses(batch.checks, tag, for_gradients=True)
        self._use_weights(weights)

    def _set_numbers(self, numbers: dict[int, float], regions: int) -> None:
        self.uniform_weights, self.batch.has_plain_parameters = numbers, bool(numbers)
        self.batch.needs_owners = any(region not in numbers for region in range(regions))

    def _use_weights(self, weights: BatchWeights) -> None:
        self.weights, self.is_ready = weights, False
        self._by_token = any(given.values.ndim == 2 for given in weights.weights.values())
        self._checked: dict[tuple[Any, ...], ExampleTag] = {}
        self._row_weights: dict[tuple[Any, ...], RowWeights] = {}
        self._entry_weights: dict[tuple[Any, ...], EntryWeights] = {}

    def end_block(self) -> None:
        """Called when no more weights can come."""
        self._pending = []

    def begin_call(self) -> None:
        if self.revised:
            raise revised_weights(self.revised)
        self.calls += 1
        self.is_ready = False

    def check_use(
        self, op: str, tag: ExampleTag, shape: Shape, partitions: Sequence[Partition]
    ) -> None:
        if tag.guesses:
            self.is_ready = False
        may_fail = self._by_token or not self.weights.is_complete
        if not may_fail and tag.examples is not None and tag.examples.ids is None:
            return
        for partition in partitions:
            if (key := (id(tag), partition.regions, *shape)) in self._checked:
                continue
            _check(self.weights, op, tag, shape, partition)
            if tag.is_cacheable():
                self._checked[key] = tag  # which keeps its `id` from being used again
            if not self.weights.is_complete:
                self._pending.append((op, tag, shape, partition))

    def begin_backward(self) -> None:
        batch, weights = self.batch, self.weights
        weights.check_complete()
        batch.begin_backward()
        self.is_ready = True
        size = batch.sizes.examples() or 0
        teachers = [weights.count_teachers(region, size) for region in range(len(weights.names))]
        counted, self._counted = self._counted, teachers
        self._count([now - before for now, before in zip(teachers, counted, strict=True)])

    def example_classes(self) -> list[Hashable]:
        size, weights = self.batch.sizes.examples() or 0, self.weights
        columns: list[list[Hashable]] = []
        for given in [each[r] for each in (weights.weights, weights.silence) for r in sorted(each)]:
            values = given.values
            if values.ndim == 2:  # an example whose tokens differ is like no other
                is_even = (values == values[:, :1]).all(1).tolist()
                firsts = zip(values[:, 0].tolist(), is_even, strict=True)
                columns.append([first if even else object() for first, even in firsts])
            else:
                columns.append(values.tolist() if values.ndim else [values.item()] * size)
        return list(zip(*columns, strict=False))

    @contextmanager
    def plain_sum(self) -> Iterator[None]:
        weights = self.weights
        if any(flags.values.any() for flags in weights.silence.values()):
            raise RoutingError(
                "In a batch with silence, torch.autograd.grad cannot give the gradient of a tensor "
                "computed from routed parameters alone. Call retain_grad() on it in the forward."
            )
        ones = ExampleValues(torch.ones((), dtype=torch.bool, device="cpu"), 0, "")
        every = dict.fromkeys(range(len(weights.names)), ones)
        numbers = self.uniform_weights
        self.uniform_weights = dict.fromkeys(numbers, 1.0)
        self._use_weights(BatchWeights(weights.names, every, {}, self.batch.checks))
        self.is_ready = True  # such a backward teaches nothing, so there is nothing to check
        try:
            yield
        finally:
            self.uniform_weights = numbers
            self._use_weights(weights)

    def second_derivative_error(self) -> RoutingError:
        return RoutingError(
            "A routed backward cannot be differentiated again (create_graph=True) unless each "
            "region has one number for a weight. Run that forward, such as a gradient penalty's, "
            "in a batch of its own or under router.unrouted(); or use gw.backward."
        )

    def reduce_kernel(self, use: KernelUse, x: Tensor, grad: Tensor) -> Grads:
        self.weights.check_padding(use.tag, grad)
        shape = grad.shape
        row_dims = use.kernel.row_dims(len(shape))
        # Most uses have an interned tag, which is quickest to find by its `id`.
        rows = self._row_weights.get((id(use.tag), shape, row_dims, grad.device))
        rows = rows or self._find_row_weights(RowIndex(use.tag, shape, row_dims), grad.device)
        return LayerGradients(use, rows, x, grad).compute()

    def _find_row_weights(self, index: RowIndex, device: torch.device) -> RowWeights:
        if (key := index.key()) is None:
            return RowWeights(self.weights, index, device)
        rows = self._row_weights.get((key, device)) or RowWeights(self.weights, index, device)
        by_id = id(rows.tag), index.shape, index.dims, device
        self._row_weights[key, device] = self._row_weights[by_id] = rows
        return rows

    def reduce_broadcast(self, use: BroadcastUse, grad: Tensor) -> Grads:
        found = []
        for partition in use.partitions:
            total = None
            for region in partition.regions:
                weights = self._weights_for(grad, region, use.tag, partition, use.op)
                part = weights.sum_to_size(grad, use.shape)
                total = partition.merge(total, part, region)
            found.append(total)
        return found

    def _weights_for(
        self, grad: Tensor, region: int, tag: ExampleTag, partition: Partition, op: str
    ) -> EntryWeights:
        self.weights.check_padding(tag, grad)
        key = (region, tag, grad.shape, grad.device)
        weights = self._entry_weights.get(key) if (is_cacheable := tag.is_cacheable()) else None
        if weights is None:
            values = self.weights.of(region, tag, grad.shape, describe_use(partition, op))
            weights = EntryWeights.of(values, grad.device)
            if is_cacheable:
                self._entry_weights[key] = weights
        return weights

    def reduce_recomputed(self, use: RecomputedUse, saved: Sequence[Tensor], grads: Grads) -> Grads:
        totals: list[Tensor | None] = [None] * len(use.parameters)
        for region in sorted({r for _, partition in use.parameters for r in partition.regions}):
            own = [
                n for n, (_, partition) in enumerate(use.parameters) if region in partition.regions
            ]
            first = use.parameters[own[0]][1]
            grad_outputs = {
                n: self._weights_for(grad, region, tag, first, use.op).apply(grad)
                for (n, tag), grad in zip(use.outputs, grads, strict=True)
                if grad is not None
            }
            reader, rows = describe_use(first, use.op), None
            if use.call.slicing is not None:
                tags = dict(use.outputs)
                rows = use.call.slicing.rows_in(
                    [
                        self.weights.of(region, tags[n], g.shape, reader) != 0
                        for n, g in grad_outputs.items()
                    ]
                )
            inputs = self._without_excluded(use, saved, region, reader)
            wanted = [use.parameters[n][0] for n in own]
            parts = use.call.gradients(inputs, wanted, grad_outputs, rows=rows)
            for n, part in zip(own, parts, strict=True):
                if not self.weights.is_taught(region):  # no example could stand in for the others
                    part = torch.zeros_like(part)
                part = _without_zero_rows(part) if part.is_sparse else part
                totals[n] = use.parameters[n][1].merge(totals[n], part, region)
        return totals

    def _without_excluded(
        self, use: RecomputedUse, saved: Sequence[Tensor], region: int, reader: str
    ) -> list[Tensor]:
        """Replace the excluded examples' inputs: a zero gradient would not cancel their NaN."""
        tensors = [tensor.detach() for tensor in saved]
        for position, tag in use.inputs:
            tensor = tensors[position] = tensors[position].to_dense()
            keep = self.weights.may_teach(region, tag, tensor.shape, reader)
            if (mask := EntryWeights.of(keep, tensor.device).keep) is not None and mask.ndim:
                tensors[position] = with_stand_ins(tensor, mask)
        return tensors


def _without_zero_rows(grad: Tensor) -> Tensor:
    """Drop the rows that only excluded examples looked up, which `SparseAdam` would still move."""
    grad = grad.coalesce()
    indices, values = grad.indices(), grad.values()
    used = values.ne(0).reshape(len(values), grad.shape[grad.sparse_dim() :].numel()).any(1)
    return torch.sparse_coo_tensor(
        indices[:, used], values[used], grad.shape, check_invariants=False, is_coalesced=True
    )


def _check(
    weights: BatchWeights, op: str, tag: ExampleTag, shape: Shape, partition: Partition
) -> None:
    """Raise what looking up the weights that have been given so far would raise."""
    for region in partition.regions:
        if region != NO_REGION and region in weights.weights:
            weights.of(region, tag, shape, describe_use(partition, op))
