"""Which region each entry of one parameter belongs to."""

import torch
from torch import Tensor

from gradwire.core import graph_objects
from gradwire.core.entry_mask import EntryMask

NO_REGION = -1
"""The number of the entries that are in no region. They get the whole gradient, as usual."""

Units = tuple[int, int] | Tensor
"""Positions along an axis: `(start, length)` if they are adjacent, or else their indices."""


class Partition:
    """One parameter's entries, divided among numbered regions.

    Attributes:
        name: The parameter's name.
        regions: The regions that have some of the entries.
        labels: Each entry's position in `regions`, in a tensor that broadcasts to `shape`. It
            takes a byte for each entry at most, up to 255 regions. `None` for a single region.
        dim: The axis along which every region is a set of slices, if there is one.
        units: Each region's slices along `dim`.
        layout: A number that is equal for partitions with the same `regions` and `units`.
        undivided: For each region, a partition that gives it every entry. It stands for that
            region's copy of a tensor that is derived from this parameter.
        read_by: The `autograd.Function` that last read the parameter, for error messages.
        number: Lets the backward of a compiled graph find this object.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        regions: tuple[int, ...],
        labels: Tensor | None = None,
        layouts: dict[object, int] | None = None,
    ) -> None:
        """Give a parameter's partitions one dict of `layouts`, and derived tensors' none."""
        self.name, self.shape, self.regions, self.labels = name, shape, regions, labels
        self.read_by: str | None = None
        self.number = graph_objects.number_tensor(graph_objects.register(self))
        self.dim: int | None = None
        self.units: dict[int, Units] = {}
        self._positions = {region: position for position, region in enumerate(regions)}
        self._on_device: dict[tuple[int, torch.device], Tensor] = {}
        self._indices: dict[tuple[int, torch.device], Tensor] = {}
        slices: tuple[int, ...] = ()
        if labels is not None and labels.numel() in labels.shape:
            self.dim, slices = labels.shape.index(labels.numel()), tuple(labels.flatten().tolist())
            indices: list[list[int]] = [[] for _ in regions]
            for index, position in enumerate(slices):
                indices[position].append(index)
            self.units = dict(zip(regions, map(_as_units, indices), strict=True))
        self.layout = -1
        self.undivided: dict[int, Partition] = {}
        if layouts is not None:
            self.layout = layouts.setdefault((regions, slices), len(layouts))
            self.undivided = {r: Partition(name, shape, (r,)) for r in {*regions, NO_REGION}}

    def on_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return `labels` or one of `units` on a device, copying it there only once."""
        if tensor.device == device:
            return tensor
        if (key := (id(tensor), device)) not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[key] = tensor.to(device)
        return self._on_device[key]

    def mask(self, region: int, device: torch.device) -> Tensor:
        """Return a region's entries as a mask that broadcasts to the parameter. Do not edit it."""
        if self.labels is None:
            return torch.ones((), dtype=torch.bool, device=device)
        labels, position = self.on_device(self.labels, device), self._positions[region]
        is_zero_or_one = position == 1 and len(self.regions) == 2
        return labels.view(torch.bool) if is_zero_or_one else labels == position

    def entries(self, region: int) -> EntryMask:
        """Return a region's entries."""
        if self.labels is None:
            return EntryMask(self.shape)
        mask = self.mask(region, self.labels.device)
        if self.dim is None:
            return EntryMask(self.shape, None, mask.expand(self.shape))
        return EntryMask(self.shape, self.dim, mask.flatten())

    def merge(self, total: Tensor | None, part: Tensor, region: int) -> Tensor:
        """Return a region's entries from `part`, and the others from `total` if there is one."""
        return part if total is None else torch.where(self.mask(region, part.device), part, total)

    def choose(self, stacked: Tensor) -> Tensor:
        """Return each entry from its own region's item of `stacked`, which has one for each region.

        A bias that is divided like its weight may use the weight's partition. This keeps an index
        of eight bytes for each entry, so it is for small parameters only.
        """
        assert self.labels is not None
        if (index := self._indices.get(key := (stacked.ndim, stacked.device))) is None:
            labels = self.labels.flatten() if stacked.ndim == 2 else self.labels
            index = labels.to(stacked.device, torch.long).expand(1, *stacked.shape[1:])
            self._indices[key] = index
        return stacked.gather(0, index).squeeze_(0)


def _as_units(indices: list[int]) -> Units:
    if indices[-1] - indices[0] + 1 == len(indices):
        return indices[0], len(indices)
    return torch.tensor(indices, device="cpu")
