"""How the regions divide each parameter among themselves."""

import functools
import operator
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradwire.core.cover import Cover
from gradwire.core.errors import RoutingError
from gradwire.core.slots import Slot, slots
from gradwire.routing.tickets import Ticketed
from gradwire.selection import REST, Region, resolve

FREE = -1
"""The number that stands for "in no region": such entries learn as usual."""


class Shares(Ticketed):
    """One parameter's entries, by region number.

    `dim` is the axis along which all the regions are slices, if there is one, and `labels` then
    gives each slice's position in `regions`.
    """

    def __init__(self, name: str, covers: dict[int, Cover], divisible: bool = True) -> None:
        super().__init__()
        self.ticket = self.new_ticket(False)
        self.name = name
        self.covers = covers
        self.regions = tuple(covers)
        self.masks = {region: cover.mask() for region, cover in covers.items()}
        self.shape = covers[self.regions[0]].shape
        dims = {cover.dim for cover in covers.values()}
        self.dim = dims.pop() if len(dims) == 1 else None
        self.labels: Tensor | None = None
        self.units: dict[int, tuple[int, int] | Tensor] = {}
        if self.dim is not None:
            flags = torch.stack([mask.reshape(-1) for mask in self.masks.values()])
            self.labels = flags.int().argmax(0)
            self.units = {r: _compact(row) for r, row in zip(self.regions, flags, strict=True)}
        self.pattern = (self.regions, None if self.labels is None else tuple(self.labels.tolist()))
        self.unseen: str | None = None
        """The custom `autograd.Function` that last read the parameter, for error messages."""
        self.alone: dict[int, Shares] = {}
        """For a tensor computed from this parameter: one region's claim on all of its gradient."""
        if divisible:
            whole = Cover(self.shape)
            self.alone = {r: Shares(name, {r: whole}, False) for r in {*self.regions, FREE}}
        self._moved: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def on(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return one of this object's tensors on a device, copying it there once."""
        if tensor.device == device or torch.compiler.is_dynamo_compiling():
            return tensor.to(device)
        key = (id(tensor), device)
        if key not in self._moved:
            with torch.inference_mode(False):
                self._moved[key] = (tensor, tensor.to(device))
        return self._moved[key][1]

    def mask(self, region: int, device: torch.device) -> Tensor:
        """Return a region's entries as a mask that broadcasts to the parameter."""
        return self.on(self.masks[region], device)


def _compact(flags: Tensor) -> tuple[int, int] | Tensor:
    """Return the true positions as `(start, length)` if they are adjacent, else as indices."""
    index = flags.nonzero().reshape(-1)
    start = int(index[0])
    return (start, len(index)) if int(index[-1]) - start + 1 == len(index) else index


def divide(model: nn.Module, regions: Mapping[str, Region]) -> dict[Slot, Shares]:
    """Resolve named regions into the shares of each parameter that any of them touches."""
    names = list(regions)
    rests = [n for n, name in enumerate(names) if regions[name] is REST]
    if len(rests) > 1:
        raise RoutingError(
            f"Regions {names[rests[0]]!r} and {names[rests[1]]!r} overlap: both are gw.REST. "
            "Keep one of them."
        )
    claims: dict[Slot, dict[int, Cover]] = {}
    for number, name in enumerate(names):
        if number not in rests:
            for slot, cover in resolve(model, regions[name]).items():
                claims.setdefault(slot, {})[number] = cover
    shares: dict[Slot, Shares] = {}
    overlaps: list[str] = []
    for slot in slots(model):
        covers = claims.get(slot, {})
        if not covers and not rests:
            continue
        if nn.parameter.is_lazy(slot.get()):
            raise RoutingError(
                f"Parameter {slot.name!r} is lazy and has no shape yet. "
                "Run one forward before gw.route."
            )
        rest: Cover | None = Cover(tuple(slot.get().shape))
        if covers:
            taken = functools.reduce(operator.or_, covers.values())
            if taken.count() != sum(cover.count() for cover in covers.values()):
                overlaps.append(_overlap(slot, covers, names))
            rest = (~taken).smallest()
        if rest is not None:
            covers[rests[0] if rests else FREE] = rest
        shares[slot] = Shares(slot.name, covers)
    if overlaps:
        more = f"; and {len(overlaps) - 5} more" if len(overlaps) > 5 else ""
        raise RoutingError(
            f"Regions overlap: {'; '.join(overlaps[:5])}{more}. Each entry can be in one region "
            "only: make the shared entries a region of their own, or use gw.REST for what is left."
        )
    return shares


def _overlap(slot: Slot, covers: dict[int, Cover], names: list[str]) -> str:
    first, second = next(
        (a, b) for a in covers for b in covers if a < b and (covers[a] & covers[b]).count()
    )
    tied = f" (tied to {', '.join(map(repr, slot.names[1:]))})" if slot.names[1:] else ""
    return f"{names[first]!r} and {names[second]!r} in {slot.name!r}{tied}"
