"""How messages name a module and its edges."""

from torch import nn

from gradwire.core.names import describe
from gradwire.edges.nests import Key


class Label:
    """A module and its name. Not a string, which Dynamo would guard on: equal blocks share code."""

    def __init__(self, name: str, module: nn.Module | None, text: str | None = None) -> None:
        self.name, self.module, self.text = name, module, text

    def __str__(self) -> str:
        if self.module is None:
            return "gw.tap"
        return self.text or describe(self.name, self.module)


TAP = Label("", None)

Place = tuple[Label, str, Key]
"""An edge: its module, its side and its key."""


def where(place: Place) -> str:
    """Name an edge in a message."""
    label, side, key = place
    return str(label) if label is TAP else f"{side} of {label} at key {key!r}"
