"""A hold as plain tensors and containers, which `torch.load(weights_only=True)` reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.entry_mask import EntryMask
from gradwire.core.errors import GradwireError, suggest
from gradwire.core.slots import Slot, slots
from gradwire.holding.held_parameter import Claim, Kind
from gradwire.holding.registry import find
from gradwire.holding.saved_values import SavedValues, values_shape

VERSION = 1


def dump(model: nn.Module, claim: Claim) -> dict[str, Any]:
    """Describe a hold: for each parameter its mask, and for an ablation the values too."""
    parameters = {}
    for slot in slots(model):
        if (held := find(slot)) and (mask := held.claims.get(claim)):
            flags = None if mask.flags is None else mask.flags.to("cpu", copy=True)
            item: dict[str, Any] = {"shape": list(mask.shape), "dim": mask.dim, "flags": flags}
            if claim.kind == "ablate" and held.saved:
                item["values"] = SavedValues.take(held.saved.to_full(), mask).values.cpu()
            parameters[slot.name] = item
    return {"version": VERSION, "kind": claim.kind, "parameters": parameters}


def parse(
    model: nn.Module, kind: Kind, state: object
) -> tuple[dict[Slot, EntryMask], dict[Slot, list[SavedValues]]]:
    """Check a saved hold against a model, and return copies of its masks and values."""
    if not (
        isinstance(state, Mapping)
        and isinstance(state.get("version"), int)
        and (state["version"] > VERSION or isinstance(state.get("parameters"), Mapping))
    ):
        raise GradwireError("That is not a saved hold. Pass what a hold's state_dict() returned.")
    if state["version"] != VERSION:
        raise GradwireError(
            f"The hold was saved in format version {state['version']}, but this gradwire reads "
            f"version {VERSION}. Upgrade gradwire."
        )
    if state.get("kind") != kind:
        raise GradwireError(
            f"The state is that of gw.{state.get('kind')}, but this hold is gw.{kind}. "
            "Load it into a hold of its own kind."
        )
    by_name = {name: slot for slot in slots(model) for name in slot.names}
    masks: dict[Slot, EntryMask] = {}
    values: dict[Slot, list[SavedValues]] = {}
    for name, item in state["parameters"].items():
        if name not in by_name:
            raise GradwireError(
                f"The saved hold names {name!r}, which this model does not have. Load it on the "
                f"model that it was saved from.{suggest(str(name), by_name)}"
            )
        slot = by_name[name]
        mask = _parse_mask(name, item, tuple(slot.get().shape))
        masks[slot] = masks[slot] | mask if slot in masks else mask
        if kind == "ablate":
            if not (
                isinstance(kept := item.get("values"), Tensor) and kept.shape == values_shape(mask)
            ):
                raise _damaged(name)
            values.setdefault(slot, []).append(SavedValues(mask, kept.detach()))
    return masks, values


def _parse_mask(name: str, item: object, shape: tuple[int, ...]) -> EntryMask:
    if not (isinstance(item, Mapping) and isinstance(item.get("shape"), list | tuple)):
        raise _damaged(name)
    if tuple(item["shape"]) != shape:
        raise GradwireError(
            f"The saved hold has {name!r} with shape {tuple(item['shape'])}, but here its shape "
            f"is {shape}. Load it on the model that it was saved from."
        )
    if "flags" not in item or (dim := item.get("dim")) not in (None, *range(len(shape))):
        raise _damaged(name)
    if (flags := item["flags"]) is None and dim is None:
        return EntryMask(shape)
    expected = shape if dim is None else (shape[dim],)
    if not (isinstance(flags, Tensor) and flags.dtype == torch.bool and flags.shape == expected):
        raise _damaged(name)
    return EntryMask(shape, dim, flags.to("cpu", copy=True))


def _damaged(name: str) -> GradwireError:
    return GradwireError(f"The saved hold's entry for {name!r} is damaged. Save the hold again.")
