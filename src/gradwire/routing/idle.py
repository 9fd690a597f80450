"""Keep a region still in an optimizer step for which no example taught it."""

from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from gradwire.core.cover import Cover
from gradwire.routing.gates import Gates
from gradwire.routing.shares import FREE, Shares


class Idle:
    """Remembers, for each parameter, the regions taught since its last step."""

    def __init__(self, gates: list[Gates]) -> None:
        self._gates = gates
        self._taught: dict[Shares, set[int]] = {gate.shares: set() for gate in gates}
        self._plain: set[Shares] = set()

    def note(self, regions: set[int]) -> None:
        """Count a backward that teaches these regions."""
        # Gradients may have been dropped without a step, as a GradScaler does after an overflow.
        arrived = any(gate.guard.arrived for gate in self._gates)
        dropped = arrived and not any(gate.has_gradient() for gate in self._gates)
        for gate in self._gates:
            self._taught[gate.shares] = regions | (set() if dropped else self._taught[gate.shares])
            gate.guard.arrived &= not dropped

    def note_plain(self, shares: Shares) -> None:
        """Count an unrouted gradient, which teaches all of a parameter."""
        self._plain.add(shares)

    def _stepping(self, ids: set[int]) -> list[Gates]:
        return [gate for gate in self._gates if any(id(t) in ids for t in gate.slot.tensors())]

    def still(self, ids: set[int]) -> Iterator[tuple[Tensor, Cover]]:
        """Yield the entries of these parameters that no rank has taught."""
        gates = self._stepping(ids)
        claims = [(gate, r) for gate in gates for r in gate.shares.regions if r != FREE]
        taught = [g.shares in self._plain or r in self._taught[g.shares] for g, r in claims]
        if claims and distributed.is_available() and distributed.is_initialized():
            flags = torch.tensor(taught, dtype=torch.int32, device=gates[0].slot.get().device)
            distributed.all_reduce(flags, distributed.ReduceOp.MAX)
            taught = flags.tolist()
        for (gate, region), moves in zip(claims, taught, strict=True):
            if not moves:
                yield from ((tensor, gate.shares.covers[region]) for tensor in gate.slot.tensors())

    def stepped(self, ids: set[int]) -> None:
        """Start counting anew for these parameters."""
        for gate in self._stepping(ids):
            self._taught[gate.shares] = set()
            self._plain.discard(gate.shares)
            gate.guard.arrived = False
