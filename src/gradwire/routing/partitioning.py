"""From named regions to a `Partition` of each parameter that they touch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradwire.core.errors import RoutingError
from gradwire.core.modules.slots import Slot
from gradwire.core.tensors.entry_mask import EntryMask
from gradwire.parameter_uses.partition import NO_REGION, Partition
from gradwire.selection import REST, Inventory, Region
from gradwire.torch_compat.deepspeed import whole_shape


class _RegionOfEntries:
    """One parameter's labels, filled in a region at a time so that no region's mask is kept.

    A label is 0 until a region takes that entry, and then 1 plus the region's position.
    """

    def __init__(self) -> None:
        self.regions: list[int] = []
        self.overlap: tuple[int, int] | None = None
        self._labels = torch.zeros((), dtype=torch.uint8, device="cpu")

    def add(self, region: int, entries: EntryMask) -> None:
        labels, mask = self._labels, entries.mask()
        device = mask.device if labels.is_cpu else labels.device
        labels, mask = labels.to(device), mask.to(device)
        if self.regions and self.overlap is None and (taken := int((labels * mask).max())):
            self.overlap = (self.regions[taken - 1], region)
        self.regions.append(region)
        if len(self.regions) > torch.iinfo(labels.dtype).max:
            labels = labels.int()
        self._labels = labels.masked_fill(mask, len(self.regions))

    def finish(self, rest: int) -> tuple[tuple[int, ...], Tensor | None]:
        """Give the remaining entries to `rest`, and return `Partition`'s regions and labels."""
        labels, regions = self._labels, self.regions
        if not labels.all():
            labels, regions = labels.int() if len(regions) == 255 else labels, [*regions, rest]
            labels = labels.masked_fill(labels == 0, len(regions))
        if len(regions) <= 2:
            return tuple(regions), labels == 2 if len(regions) == 2 else None
        return tuple(regions), labels - 1


def partition_parameters(
    model: nn.Module,
    regions: Mapping[str, Region],
    layouts: dict[object, int],
    take_inventory: type[Inventory],
) -> dict[Slot, Partition]:
    """Return the partition of each parameter that a region touches. Regions count from 0.

    A router passes the same `layouts` each time; see `Partition`.
    """
    names, inventory = list(regions), take_inventory(model)
    rests = [n for n, name in enumerate(names) if regions[name] is REST]
    if len(rests) > 1:
        raise RoutingError(
            f"Regions {names[rests[0]]!r} and {names[rests[1]]!r} overlap: both are gw.REST. "
            "Keep one of them."
        )
    labelled: dict[Slot, _RegionOfEntries] = {}
    for number, name in enumerate(names):
        for slot, entries in () if number in rests else inventory.resolve(regions[name]).items():
            labelled.setdefault(slot, _RegionOfEntries()).add(number, entries)
    _refuse_overlaps([(s, labelled[s]) for s in inventory.slots if s in labelled], names)
    partitions: dict[Slot, Partition] = {}
    rest = rests[0] if rests else NO_REGION
    for slot in inventory.slots:
        if slot not in labelled and not rests:
            continue
        if nn.parameter.is_lazy(slot.get()):
            raise RoutingError(
                f"Parameter {slot.name!r} is lazy and has no shape yet. "
                "Run one forward before gw.route."
            )
        own, labels = labelled.pop(slot).finish(rest) if slot in labelled else ((rest,), None)
        partitions[slot] = Partition(
            slot.name, tuple(whole_shape(slot.get())), own, labels, layouts
        )
    return partitions


def _refuse_overlaps(labelled: list[tuple[Slot, _RegionOfEntries]], names: list[str]) -> None:
    overlaps = []
    for slot, labels in labelled:
        if labels.overlap is not None:
            first, second = (names[region] for region in labels.overlap)
            tied = f" (tied to {', '.join(map(repr, slot.names[1:]))})" if slot.names[1:] else ""
            overlaps.append(f"{first!r} and {second!r} in {slot.name!r}{tied}")
    if overlaps:
        more = f"; and {len(overlaps) - 5} more" if len(overlaps) > 5 else ""
        raise RoutingError(
            f"Regions overlap: {'; '.join(overlaps[:5])}{more}. Each entry can be in one region "
            "only: make the shared entries a region of their own, or use gw.REST for what is left."
        )
