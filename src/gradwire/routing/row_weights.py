"""A batch's weights for the rows of a layer, in the forms that the backward needs.

Most layers lay their rows out alike, so each form is made once for a batch and then shared.
"""

import math

import torch
from torch import Tensor

from gradwire.parameter_uses.partition import Partition
from gradwire.parameter_uses.reduction import describe_use
from gradwire.routing.batch_weights import BatchWeights
from gradwire.routing.row_selection import EntryWeights, RowSelection
from gradwire.tracking.devices import on_one_device
from gradwire.tracking.row_index import RowIndex


class RowWeights:
    """The weights for some rows.

    Each method takes the partition and the op that ask, for messages.
    """

    def __init__(self, weights: BatchWeights, index: RowIndex, device: torch.device) -> None:
        self._weights, self._index, self._device = weights, index, device
        self.tag, self._shape, self.dims = index
        self._rows, self.count = index.lengths(), index.size()
        self._selections: dict[int, RowSelection | Tensor] = {}
        self._by_unit: dict[int, EntryWeights] = {}
        self._stacks: dict[tuple[int, ...], EntryWeights] = {}

    def selection(self, region: int, partition: Partition, op: str) -> RowSelection | Tensor:
        """Return a region's rows; or its weights, by row, if rows cannot be selected on the host.

        That is so if the weights are on a device, or differ within a row, as token weights do
        along a convolution's length.
        """
        if (found := self._selections.get(region)) is None:
            found = self._selections[region] = self._select(region, partition, op)
        return found

    def _select(self, region: int, partition: Partition, op: str) -> RowSelection | Tensor:
        rows = self._rows
        by_example = self._weights.by_example.get(region)
        if by_example and self._index.lies_in_order(len(by_example)):
            return RowSelection(by_example, self.count // len(by_example), self._device)
        weights = self._weights.of(region, self.tag, self._shape, describe_use(partition, op))
        weights = weights if weights.ndim else weights.view([1] * len(self._shape))
        if not weights.is_cpu or weights.shape[len(rows) :].numel() != 1:
            return self._index.flat(weights)
        # Rows that differ only in the axes after these have one weight, as an example's tokens do.
        varying = max((d + 1 for d, length in enumerate(weights.shape) if length != 1), default=0)
        values = weights.reshape(weights.shape[:varying]).expand(rows[:varying]).flatten().tolist()
        return RowSelection(values, math.prod(rows[varying:]), self._device)

    def table(self, partition: Partition, op: str) -> Tensor:
        """Return the weights of rows that are vectors, with a last axis for the regions.

        The other axes broadcast to those that list the rows.
        """
        reader = describe_use(partition, op)
        columns = [self._weights.of(r, self.tag, self._shape, reader) for r in partition.regions]
        on_device = next((column for column in columns if not column.is_cpu), columns[0])
        columns = [on_one_device(column, on_device)[0] for column in columns]
        table = torch.stack(torch.broadcast_tensors(*columns), -1)
        return table.view(*(table.shape[:-2] or [1] * len(self._rows)), len(columns))

    def by_unit(self, partition: Partition, op: str, caches: bool) -> EntryWeights:
        """Return the weight of each unit in each row: that of the unit's region.

        It broadcasts to an activation's shape. With `caches`, it is expanded to that shape, and
        kept for other layers whose units are divided alike.
        """
        if caches and (found := self._by_unit.get(partition.layout)) is not None:
            return found
        table = self.table(partition, op)
        labels = partition.labels(table.device).flatten().int()
        keep, factor = found = EntryWeights.of(table.index_select(-1, labels), self._device)
        if caches:
            keep = keep if keep is None else keep.expand(*self._rows, -1).contiguous()
            found = self._by_unit[partition.layout] = EntryWeights(keep, factor)
        return found

    def stacked(self, partition: Partition, op: str) -> EntryWeights:
        """Return `table` with the shape `(regions, rows, 1)`."""
        if (found := self._stacks.get(partition.regions)) is None:
            table = self.table(partition, op).expand(*self._rows, -1)
            stack = table.reshape(self.count, len(partition.regions), 1).transpose(0, 1)
            found = EntryWeights.of(stack.contiguous(), self._device)
            self._stacks[partition.regions] = found
        return found
