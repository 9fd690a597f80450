"""From a region to the entries of each parameter."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor, nn

from gradwire.core.cover import Cover
from gradwire.core.errors import SelectionError
from gradwire.core.names import describe, named_modules
from gradwire.core.slots import Slot, slots
from gradwire.selection.index import copy_mask
from gradwire.selection.where import Where, among, glob, items, nearest

Pieces: TypeAlias = Iterator[tuple[Slot, Cover]]


class Inventory:
    """One model's modules and parameters, listed once for all the parts of a region."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(named_modules(model))
        self.slots = slots(model)
        self.by_name = {name: slot for slot in self.slots for name in slot.names}
        self.by_place = {place: slot for slot in self.slots for place in slot.places}

    @functools.cached_property
    def _by_identity(self) -> dict[int, Slot]:
        return {id(slot.get()): slot for slot in self.slots}

    @functools.cached_property
    def _inside(self) -> dict[str, dict[Slot, None]]:
        inside: dict[str, dict[Slot, None]] = {}
        for name, slot in self.by_name.items():
            while name:
                name = name.rpartition(".")[0]
                inside.setdefault(name, {})[slot] = None
        return inside

    def groups(self, item: object) -> list[list[Slot]]:
        """Return the parameters of each module, and each lone parameter, that `item` names."""
        if isinstance(item, Tensor):
            if id(item) not in self._by_identity:
                raise SelectionError(
                    f"That tensor of shape {tuple(item.shape)} is not a parameter of this model: "
                    "it may be computed, or from a copy. Give the parameter's name; for a mask, "
                    "use gw.entries(name, mask)."
                )
            return [[self._by_identity[id(item)]]]
        if isinstance(item, str):
            if item in self.by_name:
                return [[self.by_name[item]]]
            lone = [[self.by_name[name]] for name in glob(item, self.by_name)]
            names = glob(item, self.modules)
            if not lone and not names:
                hint = nearest(item, [*self.modules, *self.by_name])
                raise SelectionError(f"No module or parameter matches {item!r}.{hint}")
        else:
            lone, names = [], list(among(self.modules, item))
        found = lone + [list(self._inside[name]) for name in names if name in self._inside]
        if not found:
            raise SelectionError(
                f"{describe(names[0], self.modules[names[0]])} has no parameters, so it is not "
                "a region. Name a layer that has some."
            )
        return found

    def resolve(self, region: "Region") -> dict[Slot, Cover]:
        """Do what `resolve` does, without listing the model again."""
        return _resolve(self, region)


class Part(abc.ABC):
    """A region that is not simply whole parameters. It means the same for any model."""

    @abc.abstractmethod
    def pieces(self, inventory: Inventory) -> Pieces:
        """Yield the region's entries. A slot may come more than once."""


Region: TypeAlias = Where | Tensor | Part | Iterable["Region"]
"""A set of parameter entries: a `where`, a parameter or its name, a `Part`, or a list of these."""


def resolve(model: nn.Module, region: Region) -> dict[Slot, Cover]:
    """Return the entries of each parameter that has some, in model order and smallest form."""
    return _resolve(Inventory(model), region)


def shape_of(slot: Slot) -> tuple[int, ...]:
    """Return a parameter's whole shape, also when it is sharded."""
    if nn.parameter.is_lazy(parameter := slot.get()):
        raise SelectionError(
            f"Parameter {slot.name!r} is lazy and has no shape yet. Run one forward first."
        )
    return tuple(parameter.shape)


def _settled(region: object) -> Any:
    """Copy lists and drain iterators, such as `layer.parameters()`."""
    if isinstance(region, list | tuple | set | frozenset | Iterator):
        return [_settled(item) for item in region]
    return region


def _resolve(inventory: Inventory, region: object) -> dict[Slot, Cover]:
    found: dict[Slot, Cover] = {}
    for item in items(_settled(region)):
        if isinstance(item, Part):
            pieces = item.pieces(inventory)
        else:
            pieces = ((s, Cover(shape_of(s))) for group in inventory.groups(item) for s in group)
        for slot, cover in pieces:
            found[slot] = found[slot] | cover if slot in found else cover
    smallest = ((slot, found[slot].smallest()) for slot in inventory.slots if slot in found)
    return {slot: cover for slot, cover in smallest if cover is not None}


class _Rest(Part):
    def pieces(self, inventory: Inventory) -> Pieces:
        raise SelectionError(
            "gw.REST stands only by itself, as one of the regions of gw.route. "
            "Elsewhere, use gw.complement(region)."
        )

    def __reduce__(self) -> str:
        return "REST"

    def __repr__(self) -> str:
        return "REST"


REST: Final[Part] = _Rest()
"""In `route`, every entry that no other region holds."""


class _Complement(Part):
    def __init__(self, region: Region) -> None:
        self.region = _settled(region)

    def pieces(self, inventory: Inventory) -> Pieces:
        taken = _resolve(inventory, self.region)
        for slot in inventory.slots:
            yield slot, ~taken[slot] if slot in taken else Cover(shape_of(slot))

    def __repr__(self) -> str:
        return f"complement({self.region!r})"


def complement(region: Region) -> Part:
    """Return the region of every entry of the model that is not in `region`."""
    return _Complement(region)


class _Entries(Part):
    def __init__(self, where: object, mask: object) -> None:
        self.where = _settled(where)
        self.mask = mask if callable(mask) else copy_mask(mask, "gw.entries")

    def pieces(self, inventory: Inventory) -> Pieces:
        chosen: dict[Slot, None] = {}
        for item in items(self.where):
            for group in inventory.groups(item):
                chosen.update(dict.fromkeys(self._meant(group)))
        for slot in chosen:
            shape, mask = shape_of(slot), self.mask
            if not isinstance(mask, Tensor):
                with torch.no_grad():
                    mask = copy_mask(mask(slot.get()), repr(slot.name))
            if mask.shape != shape:
                raise SelectionError(
                    f"A mask of shape {tuple(mask.shape)} does not fit {slot.name!r}, of shape "
                    f"{shape}. Give a mask of that shape, or name only the parameters that it fits."
                )
            yield slot, Cover(shape, None, mask)

    def _meant(self, group: list[Slot]) -> list[Slot]:
        """Leave out a layer's bias when the mask has the rank of its weight."""
        if not isinstance(self.mask, Tensor):
            return group
        return [slot for slot in group if len(shape_of(slot)) >= self.mask.ndim] or group

    def __repr__(self) -> str:
        where = "<parameter>" if isinstance(self.where, Tensor) else repr(self.where)
        return f"entries({where}, ...)"


def entries(where: Where | Tensor, mask: Tensor | Callable[[Tensor], Tensor] | Any) -> Part:
    """Return the region of the entries where a mask is true.

    Args:
        where: Modules, a parameter, or a parameter's name or glob.
        mask: A bool tensor or array of the parameter's shape, which is copied now; given a layer,
            a mask for its weight leaves its bias out. Or a function `parameter -> mask`, called
            for every parameter, biases too, each time the region is put to use.
    """
    return _Entries(where, mask)
