"""Add-ons: saved regions of whole units or heads, which are appended to another model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradwire.core.errors import GradwireError
from gradwire.core.modules.names import join
from gradwire.core.modules.slots import Slot
from gradwire.core.optimizers.zero_masters import whole_values
from gradwire.core.tensors import entries
from gradwire.core.tensors.dtypes import converted, movable
from gradwire.core.tensors.entry_mask import EntryMask, minus
from gradwire.selection import Inventory
from gradwire.selection.features import FeatureAxis
from gradwire.selection.packed import PackedMask, SavedUnits
from gradwire.selection.regions import RegionSpec
from gradwire.surgery.changes import TensorPlace
from gradwire.surgery.finding import blocks_at, find_cuts
from gradwire.surgery.growing import base_count, widen
from gradwire.surgery.model_runs import Inputs
from gradwire.surgery.resizing import Resize

# A saved tensor is laid out at its own shape, so a header may not claim one of any size.
_MOST_TIMES_LARGER = 256


def units_in(inventory: Inventory, chosen: dict[Slot, EntryMask]) -> list[Resize]:
    """Return the units and heads that a region is made of, or nothing if it has anything else."""
    try:
        cuts = find_cuts(inventory, chosen)
    except GradwireError:
        return []
    resizes = [cut for cut in cuts if isinstance(cut, Resize)]
    return resizes if len(resizes) == len(cuts) else []


def describe_units(units: list[Resize], chosen: dict[Slot, EntryMask]) -> list[SavedUnits] | str:
    """Return what a file says of its units, or why they could not be built again from it."""
    found = []
    for resize in units:
        for slot, mask in resize.entries():
            rest = minus(mask, chosen.get(slot))
            if rest is not None and entries.pack(movable(whole_values(slot.get())), rest).any():
                return f"its units also have weights in {slot.name!r} that are not in it"
        flags = torch.nn.functional.pad(resize.dropped, (1, 1))
        edges = (flags[1:] != flags[:-1]).nonzero()[:, 0].tolist()
        base = base_count(resize)
        base = base if base is not None and base <= edges[0] else None
        found.append(
            SavedUnits(resize.name, resize.block.layout.out_of, resize.before, edges, base)
        )
    return found or "it is not made of whole units or heads"


def refuse_overwriting(units: list[Resize]) -> None:
    """Raise if saved units would overwrite ones in use, while newly grown ones lie unused."""
    for resize in units:
        is_used = _is_read(resize)
        # Growth leaves units that nothing reads at the end. Pruning would zero their input too.
        last = (
            torch.arange(resize.before, device="cpu")
            >= resize.before - resize.before // resize.groups
        )
        is_waiting = not (is_used | resize.dropped)[last].any() and _has_input(resize, last)
        if is_waiting and (is_used & resize.dropped).any():
            raise GradwireError(
                f"The saved values would overwrite {resize.noun} of {resize.block.label} that are "
                "in use, while its last ones are not, as after growing. To add them, load with "
                "grow=True, into a model that has not grown for them. To overwrite, first call "
                "gw.prune(model, gw.load_region(path)).remove()."
            )


def _nonzero_features(axis: FeatureAxis) -> Tensor:
    weight = whole_values(getattr(axis.module, axis.attribute)).movedim(axis.dim, 0)
    return (movable(weight) != 0).reshape(len(weight), -1).any(1).cpu().repeat(axis.groups)


def _is_read(resize: Resize) -> Tensor:
    flags, units = torch.zeros_like(resize.dropped), torch.arange(resize.before, device="cpu")
    for layer in (layer for layer in resize.layers if layer.role == "out_of"):
        for axis in layer.axes:
            flags[resize.features(layer, units)[_nonzero_features(axis)]] = True
    return flags


def _has_input(resize: Resize, units: Tensor) -> bool:
    into = (layer for layer in resize.layers if layer.role == "into")
    return any(
        _nonzero_features(axis)[resize.features(layer, units)].any()
        for layer in into
        for axis in layer.axes
    )


@dataclass(frozen=True)
class _Axis:
    """Along one axis, flags for the add-on's features and the base's: in the file, and here."""

    saved_own: Tensor
    saved_base: Tensor
    own: Tensor
    base: Tensor


def append_units(
    model: nn.Module,
    blocks: list[SavedUnits],
    saved: Mapping[str, tuple[PackedMask, Tensor]],
    uneven: bool,
    inputs: Inputs | None,
) -> RegionSpec:
    """Grow the model by an add-on's units, give them their values, and return their region."""
    inventory = Inventory(model)
    names = {module: name for name, module in reversed(inventory.modules.items())}
    resizes = [_resize(inventory, units, saved) for units in blocks]
    axes = _axes_by_tensor(resizes, blocks)
    places = {join(names[module], key): (module, key) for module, key in axes}
    if unknown := sorted(saved.keys() - places.keys()):
        raise _misfit(f"{unknown[0]!r} is no part of the units here")
    new = {
        place: _new_entries(name, getattr(*place), axes[place], saved.get(name))
        for name, place in places.items()
    }
    _refuse_twice(new)

    def fill() -> None:
        for place, (mask, values) in new.items():
            tensor = getattr(*place).detach()
            tensor.masked_scatter_(mask.mask().to(tensor.device), values.to(tensor.device))

    return widen(model, resizes, uneven, inputs, fill)


def _refuse_twice(new: Mapping[TensorPlace, tuple[EntryMask, Tensor]]) -> None:
    """Raise if the add-on is already loaded: each layer then has a copy of its largest unit."""

    def by_feature(tensor: Tensor, dim: int) -> Tensor:
        return tensor.detach().movedim(dim, 0).flatten(1)

    has_weights = False
    for place, (mask, values) in new.items():
        if mask.dim is None or values.ndim < 2:
            continue
        present, added = by_feature(getattr(*place), mask.dim), by_feature(values, mask.dim)
        largest = added[added.abs().amax(1).argmax()].to(present.device)
        if not (present == largest).all(1).any():
            return
        has_weights |= bool(largest.any())
    if has_weights:
        raise GradwireError(
            "The model already has this add-on's units, and a second copy would double their "
            "effect. Load each add-on once, into a model that lacks it."
        )


def _axes_by_tensor(
    resizes: list[Resize], blocks: list[SavedUnits]
) -> dict[TensorPlace, dict[int, _Axis]]:
    """Describe each axis that grows, by its tensor and its number."""
    axes: dict[TensorPlace, dict[int, _Axis]] = {}
    for resize, units in zip(resizes, blocks, strict=True):
        for layer in resize.layers:
            own, others = units.flags(), (~units.flags()).nonzero()[:, 0]
            base = len(others) if units.base is None else units.base
            index = torch.arange(resize.count, device="cpu")
            in_base = torch.zeros_like(own).index_fill(0, others[:base], True)
            unit_flags = (own, in_base, index >= resize.before, index < min(base, resize.before))
            found = _Axis(*(resize.features(layer, flags) for flags in unit_flags))
            for axis in layer.axes:
                rank = getattr(axis.module, axis.attribute).ndim
                axes.setdefault((axis.module, axis.attribute), {})[axis.dim % rank] = found
    return axes


def _misfit(cause: str) -> GradwireError:
    return GradwireError(
        f"The add-on does not fit this model: {cause}. Load it into the base that it was grown on."
    )


def _resize(
    inventory: Inventory, units: SavedUnits, saved: Mapping[str, tuple[PackedMask, Tensor]]
) -> Resize:
    blocks = blocks_at(inventory, units.block) if units.block in inventory.modules else ()
    reader = join(units.block, units.reader)
    if (block := next((b for b in blocks if b.layout.out_of == units.reader), None)) is None:
        raise _misfit(f"it has no block whose units {reader!r} reads")
    if block.count < (units.base or 0):
        raise _misfit(f"{block.label} has {block.count} {block.noun}, not {units.base} or more")
    resize = Resize(block, added=sum(units.edges[1::2]) - sum(units.edges[::2]))
    resize.check()
    # Only values that are really in the file may make the model larger.
    weight = block.layers[0].axes[0]
    slot = inventory.by_place[weight.module, weight.attribute]
    has_values = slot.name in saved and saved[slot.name][1].numel() >= resize.added * block.size
    is_sane = units.count <= _MOST_TIMES_LARGER * resize.count
    if not (has_values and is_sane) or units.count * resize.groups % resize.before:
        raise _misfit(f"the saved weights of {reader!r} are for other {block.noun}")
    return resize


def _new_entries(
    name: str, present: Tensor, axes: dict[int, _Axis], saved: tuple[PackedMask, Tensor] | None
) -> tuple[EntryMask, Tensor]:
    """Return a tensor's entries that growing adds, and their values in row-major order."""
    shape = tuple(len(axes[d].own) if d in axes else n for d, n in enumerate(present.shape))
    expected = tuple(len(axes[d].saved_own) if d in axes else n for d, n in enumerate(shape))
    if present.is_meta:
        raise GradwireError(f"{name!r} is on the meta device. Load the model's weights first.")
    if saved is not None and saved[0].shape != expected:
        raise _misfit(f"{name!r} was saved with shape {saved[0].shape}, not {expected}")
    held = present.numel() + (0 if saved is None else saved[1].numel())
    if max(math.prod(expected), math.prod(shape)) > _MOST_TIMES_LARGER * held:
        raise _misfit(f"{name!r} was saved from a far larger model")
    whole = torch.zeros(expected, dtype=present.dtype, device="cpu")
    if saved is not None:  # otherwise they were all zero
        mask = saved[0].unpack()
        whole.masked_scatter_(mask.mask(), converted(name, saved[1], mask.count(), present.dtype))
    if len(axes) == 1:
        ((dim, axis),) = axes.items()
        return EntryMask(shape, dim, axis.own), whole.index_select(
            dim, axis.saved_own.nonzero()[:, 0]
        )
    return _between_hidden_layers(name, whole, axes, shape)


def _between_hidden_layers(
    name: str, whole: Tensor, axes: dict[int, _Axis], shape: tuple[int, ...]
) -> tuple[EntryMask, Tensor]:
    """Do `_new_entries` for a layer that grows on both sides, and so joins new units to old."""
    total, new = whole.count_nonzero(), ~EntryMask(shape)
    for dim, axis in axes.items():
        if axis.saved_base.sum() != axis.base.sum():
            raise _misfit(f"{name!r} was saved from a model with more units")
        source, target = (
            torch.cat([base.nonzero(), own.nonzero()])[:, 0]
            for base, own in ((axis.saved_base, axis.saved_own), (axis.base, axis.own))
        )
        moved = whole.new_zeros((*whole.shape[:dim], shape[dim], *whole.shape[dim + 1 :]))
        whole = moved.index_copy_(dim, target, whole.index_select(dim, source))
        new |= EntryMask(shape, dim, axis.own)
    if whole.count_nonzero() != total:
        raise GradwireError(
            f"In {name!r}, the add-on has learned weights to another add-on's units, which would "
            "be lost. Save the two as one region, or load it without grow=True into a model of "
            "the shape that it was saved from."
        )
    return new, whole.masked_select(new.mask())
