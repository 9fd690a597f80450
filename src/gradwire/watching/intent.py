"""What the user did to gradients on purpose, which is no finding."""

from typing import Any

from torch import nn

from gradwire.core.cover import Cover
from gradwire.core.names import named_modules
from gradwire.edges import rewritten
from gradwire.edges.backward import apply_rules
from gradwire.edges.ruling import UntilBackward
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


def note_taps(node: Any, visited: set[Any], intent: Intent) -> None:
    """Add the layers just before a rule in the graph behind `node`: `tap` leaves no other trace."""
    pending = [(node, False)]
    while pending:
        node, ruled = state = pending.pop()
        if node is None or state in visited:
            continue
        visited.add(state)
        back = getattr(node, "back", None)
        back = back.back if isinstance(back, UntilBackward) else back
        if getattr(back, "func", None) is apply_rules:
            ruled = True
        elif isinstance(member := getattr(back, "args", (None,))[0], Member):  # a probe's edge
            if ruled:
                intent.ruled.add(member.layer.index)
            ruled = False
        pending.extend((behind, ruled) for behind, _ in node.next_functions)


def masks(model: nn.Module) -> dict[str, Cover]:
    """Return the held entries by name. Under FSDP, holds mask a gradient after it is watched."""
    return {name: cover for slot, cover in held(model).items() for name in slot.names}
