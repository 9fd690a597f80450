"""What only the autograd graph tells: which layer reads which, and where a `tap` is."""

from typing import Any

from gradwire.edges.backward import apply_rules
from gradwire.edges.ruling import UntilBackward
from gradwire.watching.layers import Member
from gradwire.watching.ledger import Ledger
from gradwire.watching.sightings import Side


def survey(node: Any, visited: set[Any], ledger: Ledger) -> None:
    """Note, for each layer behind `node`, a layer that reads it and whether a rule follows it."""
    pending: list[tuple[Any, bool, int | None]] = [(node, False, None)]
    while pending:
        node, ruled, reader = pending.pop()
        if node is None or (state := (node, ruled, reader is None)) in visited:
            continue
        visited.add(state)
        back = getattr(node, "back", None)
        back = back.back if isinstance(back, UntilBackward) else back
        if getattr(back, "func", None) is apply_rules:
            ruled = True
        elif (probe := getattr(back, "args", ())) and isinstance(member := probe[0], Member):
            index = member.layer.index
            if ruled:
                ledger.intent.ruled.add(index)
            ruled = False
            if probe[1] is Side.GRAD_INPUT:
                reader = index if member.weighted else reader
            elif ledger.readers.get(index) is None:
                ledger.readers[index] = reader
        pending.extend((behind, ruled, reader) for behind, _ in node.next_functions)
