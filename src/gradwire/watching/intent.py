"""What the user did to gradients on purpose, which is no finding."""

from torch import nn

from gradwire.core.cover import Cover
from gradwire.core.names import named_modules
from gradwire.core.open_batches import OPEN
from gradwire.edges import rewritten
from gradwire.holding import held
from gradwire.holding.keeper import find
from gradwire.routing import routed
from gradwire.routing.tracker import Tracker
from gradwire.watching.layers import Member, within
from gradwire.watching.ledger import Intent


class Intentions:
    """Notes rules, holds and routes while they are attached: by a report they may be gone."""

    def __init__(self, model: nn.Module, members: list[Member], intent: Intent) -> None:
        self.model, self.intent = model, intent
        indices = {member.layer.name: member.layer.index for member in members}
        self._modules, index = [], -1
        for name, module in named_modules(model):
            index = indices.get(name, index)  # one that is not watched counts for the layer before
            self._modules.append((name, module, index))

    def note(self) -> None:
        """Add the rules and the holds."""
        inside = None
        for name, module, index in self._modules:
            if inside is None or not within(name, inside):
                inside = name if rewritten(module) else None
            if inside is not None:
                self.intent.ruled.add(index)
        for slot, cover in held(self.model).items():
            if cover.whole:
                self.intent.frozen.update(slot.names)
            if (record := find(slot)) and record.zeros:
                self._zeroed(slot.names, "held", record.zeros)

    def note_batches(self) -> None:
        """Add the regions that the open batches silence."""
        for scope in OPEN.batches:
            if isinstance(scope, Tracker) and scope.plan.silent:
                for gate in scope.gates:
                    for region in scope.plan.silent.keys() & gate.shares.covers.keys():
                        self._zeroed(gate.slot.names, region, gate.shares.covers[region])

    def note_routes(self, compiled: bool) -> None:
        """Add the routed parameters. A compiled graph does not show which it has silenced."""
        self.intent.routed |= routed(self.model)
        if compiled:
            self._zeroed(tuple(self.intent.routed), "compiled", Cover(()))

    def masks(self) -> dict[str, Cover]:
        """Return the held entries by name. Under FSDP, holds mask a gradient after it is seen."""
        return {name: cover for slot, cover in held(self.model).items() for name in slot.names}

    def _zeroed(self, names: tuple[str, ...], cause: str | int, cover: Cover) -> None:
        self.intent.zeroed.update({(name, cause): cover for name in names})
