"""The three holds and their handle."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradwire.core.entry_mask import EntryMask
from gradwire.core.errors import GradwireError
from gradwire.core.handles import Handle
from gradwire.core.names import unwrap
from gradwire.core.slots import Slot, slots
from gradwire.holding import keeper, loading, momentum, saving, strays
from gradwire.holding.record import Claim, Kind, Record
from gradwire.holding.stash import Stash, minus
from gradwire.selection import Region, resolve


class Hold(Handle):
    """What `freeze`, `prune` and `ablate` return. It holds until it is removed, kept or not."""

    def __init__(self, model: nn.Module, region: Region, kind: Kind) -> None:
        super().__init__()
        self._model, self._claim = unwrap(model), Claim(kind)
        self._searched = self._begun = False
        self.update(region)
        self._begun = True

    def update(self, region: Region) -> None:
        """Hold `region` instead. If that raises, the model and the hold are as they were.

        A pruned entry that is let go starts from zero, and its momentum in the optimizer
        (`momentum_buffer`, `exp_avg`) is cleared. An ablated one gets its value back.
        """
        with self._changing("update"):
            moved = self._moved()
            self._hold(resolve(self._model, region))
        strays.warn_of(moved)

    def remove(self) -> None:
        """Let every entry go, as `update` does. Calling it again does nothing."""
        if self.active:
            with self._changing("remove"):
                moved = self._moved()
                self._hold({}, removing=True)
                super().remove()
            strays.warn_of(moved)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the region, and of an ablation's values, for `torch.save`."""
        with self._changing("state_dict"):
            return saving.dump(self._model, self._claim)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Hold what a hold of the same kind held. The model's own state may load before or after.

        Raises:
            GradwireError: If the state is from another model, kind of hold or format version.
        """
        with self._changing("load_state_dict"):
            self._hold(*saving.parse(self._model, self._claim.kind, state))

    @contextmanager
    def dense_gradients(self) -> Iterator[dict[str, Tensor]]:
        """Read the gradient that held entries would have had, as RigL does to regrow weights.

        Yields:
            A dict that, once the block has ended, maps the name of each held parameter that got
            a gradient in it to a copy of its unmasked `.grad`. By then `.grad` is masked as usual.
        """
        dense: dict[str, Tensor] = {}

        def read(record: Record, grad: Tensor) -> None:
            found = (places[place] for place in record.places if place in places)
            dense[next(found, record.name)] = grad.detach().clone()

        with self._changing("dense_gradients"):
            if self._claim.reader:
                raise GradwireError(
                    "This hold is already inside dense_gradients(). Do not nest it."
                )
            places = {place: slot.name for slot in slots(self._model) for place in slot.places}
            self._claim.reader = read
            for record in self._records():
                record.fresh = False
                record.derive()
        try:
            yield dense
        finally:
            for record in (records := self._records()):
                record.show_grad()
            self._claim.reader = None
            for record in records:
                record.derive()
                record.mask_grad()

    @contextmanager
    def _changing(self, method: str) -> Iterator[None]:
        if not self.active:
            raise GradwireError(f"Cannot call {method}() on a hold that was removed. Hold again.")
        with keeper.changing(self._model):
            yield

    def _records(self) -> list[Record]:
        return [record for record in keeper.records() if self._claim in record.claims]

    def _moved(self) -> list[str]:
        return [r.name for r in self._records() if r.held and r.witness.moved(r.tensor, r.held)]

    def _hold(
        self,
        covers: Mapping[Slot, EntryMask],
        saved: Mapping[Slot, list[Stash]] | None = None,
        removing: bool = False,
    ) -> None:
        """Replace the claim's covers. `saved` is given, if only empty, to resume a saved hold."""
        self._check(covers, removing)
        wanted: dict[Record, Slot | None] = {keeper.enrol(slot): slot for slot in covers}
        wanted |= {record: None for record in self._records() if record not in wanted}
        released = []
        for record, slot in wanted.items():
            record.show_grad()
            pruned = record.pruned
            given = saved.get(slot, ()) if saved and slot else ()
            if slot and not self._begun:
                record.withheld.take(self._claim, record.tensor.grad, covers[slot])
            record.set(self._claim, covers[slot] if slot else None, given)
            if removing:
                record.withheld.give(self._claim, record.tensor, list(record.claims.items()))
            record.mask_grad()
            record.witness.forget()
            if (
                self._claim.kind == "prune"
                and record.fits
                and (free := minus(pruned, record.pruned))
            ):
                if saved is None:
                    released.append((record.tensor, free))
                    record.loaded = None
                else:
                    loading.give_back(record, free)
        if released:
            momentum.clear(released, search=not self._searched)
            self._searched = True

    def _check(self, covers: Mapping[Slot, EntryMask], removing: bool) -> None:
        ablating = self._claim.kind == "ablate"
        if ablating or not removing:
            for record in [*self._records(), *filter(None, map(keeper.find, covers))]:
                record.check()
                if ablating and record.successors():  # its values would have nowhere to go
                    raise record.reparametrized()
        for slot in covers:
            if ablating and slot.get().is_meta:
                raise GradwireError(
                    f"Parameter {slot.name!r} is on the meta device, so it has no values to give "
                    "back. Ablate once the model is loaded."
                )
            if not slot.get().is_leaf:
                raise GradwireError(
                    f"Parameter {slot.name!r} has a stand-in while its module runs. "
                    "Change the hold outside that module's forward."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that keeps its handle in an attribute must still copy to a plain model.
        return _removed, (self._claim.kind,)

    def __repr__(self) -> str:
        covers = [record.claims[self._claim] for record in self._records()]
        held = f"{sum(cover.count() for cover in covers):,} entries of {len(covers)} parameters"
        return f"<Hold: {self._claim.kind}, {held if self.active else 'removed'}>"


def _removed(kind: Kind) -> Hold:
    hold = object.__new__(Hold)
    Handle.__init__(hold)
    Handle.remove(hold)
    vars(hold)["_claim"] = Claim(kind)
    return hold


def freeze(model: nn.Module, region: Region) -> Hold:
    """Keep a region's entries at their values, bit for bit, under any `torch.optim` optimizer.

    Their gradient is zero. Loading a checkpoint into the model sets the frozen values.

    Args:
        model: The model, which may be wrapped by DDP or `torch.compile`, or sharded by FSDP2.
        region: The entries: a `where`, parameters, or what `out_features`, `entries` and the
            like return.
    """
    return Hold(model, region, "freeze")


def prune(model: nn.Module, region: Region) -> Hold:
    """Set a region's entries to zero and keep them there. Their values are gone for good.

    Args:
        model: The model, as for `freeze`.
        region: The entries to remove. A mask is true where the weight is *absent*.
    """
    return Hold(model, region, "prune")


def ablate(model: nn.Module, region: Region) -> Hold:
    """Keep a region's entries at zero, and give them their values back when released.

    Args:
        model: The model, as for `freeze`.
        region: The entries to switch off.
    """
    return Hold(model, region, "ablate")
