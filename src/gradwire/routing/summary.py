"""A router's regions, as a table."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from gradwire.core.tensors.shards import gathered
from gradwire.parameter_uses.gates import SlotGates
from gradwire.torch_compat.deepspeed import has_masters


class RegionSummary(NamedTuple):
    """One region's figures.

    Attributes:
        parameters: The names of the parameters that it touches.
        entries: How many entries it has.
        examples: How many examples have taught it, in this process.
        grad_norm: The L2 norm of its entries' present gradient.
    """

    parameters: tuple[str, ...]
    entries: int
    examples: int
    grad_norm: float


class Summary(Mapping[str, RegionSummary]):
    """Each region's figures, by name. Prints as a table."""

    def __init__(self, regions: dict[str, RegionSummary]) -> None:
        self._regions = regions

    def __getitem__(self, name: str) -> RegionSummary:
        return self._regions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)

    def scalars(self, prefix: str = "routing/") -> dict[str, float]:
        """Return the figures that change, flat, for a logger."""
        return {
            f"{prefix}{name}/{field}": float(getattr(region, field))
            for name, region in self._regions.items()
            for field in ("examples", "grad_norm")
        }

    def __repr__(self) -> str:
        rows = [("region", "entries", "examples", "grad norm", "parameters")]
        for name, r in self._regions.items():
            more = f" and {len(r.parameters) - 3} more" if len(r.parameters) > 3 else ""
            listed = ", ".join(r.parameters[:3]) + more
            rows.append((name, f"{r.entries:,}", f"{r.examples:,}", f"{r.grad_norm:.3g}", listed))
        widths = [max(len(row[i]) for row in rows) for i in range(4)]
        return "\n".join(
            "  ".join(
                [row[0].ljust(widths[0]), *(row[i].rjust(widths[i]) for i in (1, 2, 3)), row[4]]
            )
            for row in rows
        )


@torch.no_grad()
def summarise(names: list[str], every: list[SlotGates], examples: list[int]) -> Summary:
    """Measure each region. With sharded parameters, every rank must call it."""
    regions = {}
    for number, name in enumerate(names):
        own = [gates for gates in every if number in gates.partition.regions]
        squares = []
        for gates in own:
            grad = gates.slot.get().grad
            if grad is not None:
                grad = gathered(grad).to_dense()
                inside = grad.where(gates.partition.mask(number, grad.device), 0)
                wide = torch.promote_types(inside.dtype, torch.float32)
                squares.append(torch.linalg.vector_norm(inside, dtype=wide))
        norms = torch.stack([s.to(squares[0].device) for s in squares]).tolist() if squares else []
        regions[name] = RegionSummary(
            tuple(gates.slot.name for gates in own),
            sum(gates.partition.entries(number).count() for gates in own),
            examples[number],
            # DeepSpeed moves each gradient out of `.grad` as it arrives.
            math.nan if any(has_masters(g.slot.get()) for g in own) else math.hypot(*norms),
        )
    return Summary(regions)
