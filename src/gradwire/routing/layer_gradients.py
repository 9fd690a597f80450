"""The routed gradients of a layer that has a kernel, by the cheapest method that fits."""

import math
from typing import Any

import torch
from torch import Tensor

from gradwire.kernels import Gradients, Needs
from gradwire.parameter_uses.partition import Partition
from gradwire.parameter_uses.reduction import Grads, KernelUse
from gradwire.routing.row_selection import EntryWeights, RowSelection, scaled
from gradwire.routing.row_weights import RowWeights

_SMALL = 2**15  # entries, below which an op's launch costs more than its arithmetic
_MOST_BLOCKS = 4  # with more regions of units, one weighted product beats one for each
_WIDE = 64  # units: on the CPU, slices that are this wide on average still get a product each


class LayerGradients:
    """One backward through a layer, given its prepared input and its output gradient."""

    def __init__(self, use: KernelUse, rows: RowWeights, x: Tensor, grad: Tensor) -> None:
        self._use, self._kernel, self._rows = use, use.kernel, rows
        self._x, self._grad = x, grad
        self._size = x.numel() + grad.numel()

    def _by_row(self) -> tuple[Tensor, Tensor]:
        """Return the input and the gradient with all their rows along the first axis."""
        x, grad, dims = self._x, self._grad, self._rows.dims
        if dims == 1:
            return x, grad
        if dims == 0:
            return x[None], grad[None]
        return x.flatten(0, dims - 1), grad.flatten(0, dims - 1)

    def compute(self) -> Grads:
        """Return the gradient of each of the use's weights, and then of each of its biases."""
        weights, biases = self._use.weights, self._use.biases
        if len(weights) == len(biases) == 1 and self._are_divided_alike(weights[0], biases[0]):
            return self._of_partition(weights[0], (True, True))
        found = []
        for partition in weights:
            found.append(self._of_partition(partition, (True, False))[0])
        for partition in biases:
            found.append(self._of_partition(partition, (False, True))[1])
        return found

    def _are_divided_alike(self, weight: Partition, bias: Partition) -> bool:
        if len(weight.regions) == 1 or weight.dim is None:
            return len(weight.regions) == 1 and weight.regions == bias.regions
        units = self._kernel.units(weight.dim)
        return weight.layout == bias.layout and units is not None and units[0]

    def _of_partition(self, partition: Partition, needs: Needs) -> Gradients:
        """Return the gradient of a weight, of a bias, or of both if they are divided alike."""
        regions, shape = partition.regions, self._use.weight_shape
        if len(regions) == 1:
            return self._of_region(regions[0], partition, *self._by_row(), shape, needs)
        traits, dim = self._kernel.traits(), partition.dim
        if traits.is_matmul:
            is_small = len(regions) * max(self._size, math.prod(shape)) < _SMALL
            # On a device, the check for NaN in `_by_weighted_units` takes several more launches.
            if is_small and (dim is None or not self._grad.is_cpu):
                return self._by_batched_product(partition, needs)
            if dim is not None and (is_small or not self._suits_blocks(partition, dim)):
                return self._by_weighted_units(partition, dim, is_small, needs)
        if dim is not None and not traits.is_sparse:
            if needs[0] and (units := self._kernel.units(dim)) is not None:
                return self._by_blocks(partition, *units, needs)
            if traits.is_lookup:
                return self._by_looked_up_slice(partition, needs)
        return self._by_full_gradients(partition, needs)

    def _suits_blocks(self, partition: Partition, dim: int) -> bool:
        count = len(partition.regions)
        if count <= _MOST_BLOCKS:
            return True
        are_slices = all(isinstance(units, tuple) for units in partition.units.values())
        return self._grad.is_cpu and are_slices and partition.shape[dim] >= _WIDE * count

    def _of_region(
        self, region: int, partition: Partition, x: Tensor, grad: Tensor, shape: Any, needs: Needs
    ) -> Gradients:
        """Return the gradients that one region's rows give."""
        kernel, selection = self._kernel, self._rows.selection(region, partition, self._use.op)
        if not isinstance(selection, RowSelection):
            if x.is_floating_point():
                used = (selection != 0).reshape(len(x), -1).any(1).view(-1, *[1] * (x.ndim - 1))
                x = EntryWeights.of(used, x.device).select(x)
            grad = EntryWeights.of(selection, grad.device).apply(grad)
            return kernel.gradients(x, grad, shape, needs)
        launches_matter = self._size < _SMALL or not grad.is_cpu
        groups = selection.groups(in_one=launches_matter)
        if not groups:  # zeros, not `None`: every rank of a distributed run must send a gradient
            return kernel.gradients(
                torch.zeros_like(x[:1]), torch.zeros_like(grad[:1]), shape, needs
            )
        total = None
        for group in groups:
            found = self._of_rows(group.take(x), group.take(grad), group.factor, shape, needs)
            total = found if total is None else (_add(total[0], found[0]), _add(total[1], found[1]))
        return total  # type: ignore[return-value]

    def _of_rows(
        self, x: Tensor, grad: Tensor, factor: Tensor | None, shape: Any, needs: Needs
    ) -> Gradients:
        kernel = self._kernel
        if factor is None:
            return kernel.gradients(x, grad, shape, needs)
        if kernel.traits().is_matmul and grad.element_size() >= 4 and x.shape[1] < grad.shape[1]:
            weight = None  # scale the narrower of the two factors
            if needs[0]:
                weight = kernel.gradients(scaled(x, factor[:, None]), grad, shape, (True, False))[0]
            return weight, factor.to(grad.dtype) @ grad if needs[1] else None
        grad = scaled(grad, factor.view(-1, *[1] * (grad.ndim - 1)))
        return kernel.gradients(x, grad, shape, needs)

    def _by_full_gradients(self, partition: Partition, needs: Needs) -> Gradients:
        """Compute the whole gradient from each region's rows, and keep that region's entries."""
        total: list[Tensor | None] = [None, None]
        x, grad = self._by_row()
        for region in partition.regions:
            parts = self._of_region(region, partition, x, grad, self._use.weight_shape, needs)
            for n, part in enumerate(parts):
                if part is not None:
                    total[n] = partition.merge(total[n], part, region)
        return total[0], total[1]

    def _by_batched_product(self, partition: Partition, needs: Needs) -> Gradients:
        """Do what `_by_full_gradients` does in one `bmm`: more arithmetic, but the fewest ops."""
        (x, grad), weights = self._by_row(), self._rows.stacked(partition, self._use.op)
        if weights.keep is None:  # no row is excluded, so nothing gives the tensors a first axis
            x, grad = (t.expand(len(partition.regions), -1, -1) for t in (x, grad))
        grad = weights.apply(grad)
        weight = None
        if needs[0]:
            x = weights.select(x.to(grad.dtype))
            is_transposed = self._kernel.units(0) == (False, -1)
            weight = partition.choose(x.mT.bmm(grad) if is_transposed else grad.mT.bmm(x))
        if needs[1]:
            bias = self._use.biases[0] if needs[0] else partition
            return weight, bias.choose(grad.sum(1))
        return weight, None

    def _by_blocks(
        self, partition: Partition, on_output: bool, axis: int, needs: Needs
    ) -> Gradients:
        """Compute each region's units from that region's rows alone: the least arithmetic."""
        dim, shape = partition.dim or 0, list(self._use.weight_shape)
        all_x, all_grad = self._by_row()
        weight = self._grad.new_empty(shape)
        bias = self._grad.new_empty(shape[dim]) if needs[1] else None
        for region, units in partition.units.items():
            side = all_grad if on_output else all_x
            if isinstance(units, Tensor):
                units = partition.on_device(units, side.device)
                side = side.index_select(axis, units)
            else:
                side = side.narrow(axis, *units)
            x, grad = (all_x, side) if on_output else (side, all_grad)
            shape[dim] = side.shape[axis]
            blocks = self._of_region(region, partition, x, grad, tuple(shape), needs)
            for whole, to, block in zip((weight, bias), (dim, 0), blocks, strict=True):
                if whole is not None and block is not None:
                    if isinstance(units, Tensor):
                        whole.index_copy_(to, units, block)
                    else:
                        whole.narrow(to, *units).copy_(block)
        return weight, bias

    def _by_weighted_units(
        self, partition: Partition, dim: int, is_small: bool, needs: Needs
    ) -> Gradients:
        """Weigh each unit of each row by its own region's weight, and then take one product."""
        on_output = not needs[0] or self._kernel.units(dim) == (True, -1)
        weights = self._rows.by_unit(partition, self._use.op, caches=is_small)
        side, other = (self._grad, self._x) if on_output else (self._x, self._grad)
        side = weights.apply(side)
        keep = weights.keep if needs[0] else None
        if keep is not None and not (other.is_cpu and math.isfinite(other.sum().item())):
            # A zero does not cancel NaN in the other factor, so move such rows' NaN to this one.
            broken = ~other.isfinite().all(-1, keepdim=True)
            side, other = side.masked_fill(broken & keep, math.nan), other.masked_fill(broken, 0)
        x, grad = (other, side) if on_output else (side, other)
        return self._kernel.gradients(x, grad, self._use.weight_shape, needs)

    def _by_looked_up_slice(self, partition: Partition, needs: Needs) -> Gradients:
        """Weigh each row of an embedding by the region of the one vector that it has looked up."""
        ids, grad, device = self._x, self._grad, self._grad.device
        labels = partition.labels(device).flatten()[ids].long()
        table = self._rows.table(partition, self._use.op).to(device, non_blocking=True)
        weights = table.expand(*ids.shape, -1).gather(-1, labels[..., None])
        grad = EntryWeights.of(weights, device).apply(grad)
        return self._kernel.gradients(ids, grad, self._use.weight_shape, needs)


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None or second is None else first.add_(second)
