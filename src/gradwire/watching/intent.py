"""What the user did to gradients on purpose, which is no finding."""

from torch import nn

from gradwire.core.cover import Cover
from gradwire.core.names import named_modules
from gradwire.edges import rewritten
from gradwire.holding import held
from gradwire.watching.layers import Member, within
from gradwire.watching.ledger import Intent


def note(model: nn.Module, members: list[Member], intent: Intent) -> None:
    """Add the rules and holds that are attached now. They may be gone by the time of a report."""
    indices = {member.layer.name: member.layer.index for member in members}
    previous, inside = -1, None
    for name, module in named_modules(model):
        if inside is None or not within(name, inside):
            inside = name if rewritten(module) else None
        previous = indices.get(name, previous)
        if inside is not None:  # a module that is not watched counts for the layer before it
            intent.ruled.add(previous)
    for slot, cover in held(model).items():
        intent.held.update(slot.names)
        if cover.whole:
            intent.frozen.update(slot.names)


def masks(model: nn.Module) -> dict[str, Cover]:
    """Return the held entries by name. Under FSDP, holds mask a gradient after it is watched."""
    return {name: cover for slot, cover in held(model).items() for name in slot.names}
