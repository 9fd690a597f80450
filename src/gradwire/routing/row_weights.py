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
from gradwire.tracking.owner_map import Shape, on_one_device
from gradwire.tracking.tags import ExampleTag


class RowWeights:
    """The weights for an output of this tag and shape, whose first `row_dims` axes list the rows.

    Each method takes the partition and the op that ask, for messages.
    """

    def __init__(
        self,
        weights: BatchWeights,
        tag: ExampleTag,
        shape: Shape,
        row_dims: int,
        device: torch.device,
    ) -> None:
        self._weights, self._tag, self._shape, self._device = weights, tag, shape, device
        self._rows = shape[:row_dims]
        self.count = math.prod(self._rows)
        self._selections: dict[int, RowSelection | Tensor] = {}
        self._stacks: dict[tuple[int, ...], EntryWeights] = {}

    def selection(self, region: int, partition: Partition, op: str) -> RowSelection | Tensor:
        """Return a region's rows; or its weights, by row, if rows cannot be selected on the host.

        That is so if the weights are on a device, or differ within a row, as token weights do
        along a convolution's length.
        """
        if (found := self._selections.get(region)) is None:
            weights = self._weights.of(region, self._tag, self._shape, describe_use(partition, op))
            within = weights.shape[len(self._rows) :]
            if weights.is_cpu and within.numel() == 1:
                found = RowSelection(weights, self._rows, self._device)
            else:
                within = within or torch.Size([1] * (len(self._shape) - len(self._rows)))
                found = weights.expand(*self._rows, *within).reshape(self.count, *within)
            self._selections[region] = found
        return found

    def table(self, partition: Partition, op: str) -> Tensor:
        """Return the weights of rows that are vectors, with a last axis for the regions.

        The other axes broadcast to those that list the rows.
        """
        reader = describe_use(partition, op)
        columns = [self._weights.of(r, self._tag, self._shape, reader) for r in partition.regions]
        on_device = next((column for column in columns if not column.is_cpu), columns[0])
        columns = [on_one_device(column, on_device)[0] for column in columns]
        table = torch.stack(torch.broadcast_tensors(*columns), -1)
        return table.view(*(table.shape[:-2] or [1] * len(self._rows)), len(columns))

    def stacked(self, partition: Partition, op: str) -> EntryWeights:
        """Return `table` with the shape `(regions, rows, 1)`."""
        if (found := self._stacks.get(partition.regions)) is None:
            table = self.table(partition, op).expand(*self._rows, -1)
            stack = table.reshape(self.count, len(partition.regions), 1).transpose(0, 1)
            found = EntryWeights.of(stack.contiguous(), self._device)
            self._stacks[partition.regions] = found
        return found
