"""Check the `(loss, region)` pairs, and resolve them to the entries that each loss teaches."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from gradwire.core.arguments import bad_argument
from gradwire.core.entry_mask import EntryMask, minus, union
from gradwire.core.errors import GradwireError
from gradwire.core.slots import Slot
from gradwire.selection import REST, Inventory, Region


@dataclass
class LossTargets:
    """One loss and the trainable entries that it teaches.

    Attributes:
        position: The index of the first pair that has this loss, for messages.
        entries: For each parameter, one mask for each pair that has this loss and touches it.
    """

    loss: Tensor
    position: int
    entries: dict[Slot, list[EntryMask]] = field(default_factory=dict)


def resolve_pairs(model: nn.Module, pairs: object) -> list[LossTargets]:
    """Return each distinct loss that has something to teach."""
    checked, inventory = _checked(pairs), Inventory(model)
    named = [{} if region is REST else inventory.resolve(region) for _, region in checked]
    by_loss: dict[int, LossTargets] = {}
    for position, ((loss, region), found) in enumerate(zip(checked, named, strict=True)):
        targets = by_loss.setdefault(id(loss), LossTargets(loss, position))
        for slot, mask in (_rest(inventory, named) if region is REST else found).items():
            if slot.get().requires_grad:
                targets.entries.setdefault(slot, []).append(mask)
    return [targets for targets in by_loss.values() if targets.entries]


def _rest(inventory: Inventory, named: list[dict[Slot, EntryMask]]) -> dict[Slot, EntryMask]:
    rest = {}
    for slot in inventory.slots:
        if not nn.parameter.is_lazy(parameter := slot.get()):  # a lazy one was in no forward
            taken = union(found.get(slot) for found in named)
            if (left := minus(EntryMask(tuple(parameter.shape)), taken)) is not None:
                rest[slot] = left
    return rest


def _checked(pairs: object) -> list[tuple[Tensor, Region]]:
    if not (isinstance(pairs, list | tuple) and pairs):
        raise bad_argument(pairs, "gw.backward's pairs", "a list of one or more (loss, region)")
    for position, pair in enumerate(pairs):
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise bad_argument(pair, f"gw.backward's pairs[{position}]", "a pair (loss, region)")
        loss, what = pair[0], f"The loss in gw.backward's pairs[{position}]"
        if not (isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1):
            raise bad_argument(loss, what, "a floating-point tensor with one entry")
        if not loss.requires_grad:
            raise GradwireError(
                f"{what} does not require grad. Compute it from trainable parameters, outside "
                "torch.no_grad() and without detach()."
            )
    return [(loss, region) for loss, region in pairs]
