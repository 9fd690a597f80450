"""The three holds and their handle."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradwire.core.entry_mask import EntryMask, minus
from gradwire.core.errors import GradwireError
from gradwire.core.handles import Handle
from gradwire.core.names import unwrap
from gradwire.core.slots import Slot, slots
from gradwire.holding import loading, momentum, registry, state_dict
from gradwire.holding.copy_detection import warn_of_moved
from gradwire.holding.held_parameter import Claim, HeldParameter, Kind
from gradwire.holding.saved_values import SavedValues
from gradwire.selection import Region, resolve


class Hold(Handle):
    """What `freeze`, `prune` and `ablate` return. It holds until it is removed, kept or not."""

    def __init__(self, model: nn.Module, region: Region, kind: Kind) -> None:
        super().__init__()
        self._model, self._claim = unwrap(model), Claim(kind)
        self._searched_for_optimizers = self._begun = False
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
        warn_of_moved(moved)

    def remove(self) -> None:
        """Let every entry go, as `update` does. Calling it again does nothing."""
        if self.active:
            with self._changing("remove"):
                moved = self._moved()
                self._hold({}, removing=True)
                super().remove()
            warn_of_moved(moved)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the region, and of an ablation's values, for `torch.save`."""
        with self._changing("state_dict"):
            return state_dict.dump(self._model, self._claim)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Hold what a hold of the same kind held. The model's own state may load before or after.

        Raises:
            GradwireError: If the state is from another model, kind of hold or format version.
        """
        with self._changing("load_state_dict"):
            self._hold(*state_dict.parse(self._model, self._claim.kind, state))

    @contextmanager
    def dense_gradients(self) -> Iterator[dict[str, Tensor]]:
        """Read the gradient that held entries would have had, as RigL does to regrow weights.

        Yields:
            A dict that, once the block has ended, maps the name of each held parameter that got
            a gradient in it to a copy of its unmasked `.grad`. By then `.grad` is masked as usual.
        """
        dense: dict[str, Tensor] = {}

        def read(parameter: HeldParameter, grad: Tensor) -> None:
            found = (places[place] for place in parameter.places if place in places)
            dense[next(found, parameter.name)] = grad.detach().clone()

        with self._changing("dense_gradients"):
            if self._claim.read_dense:
                raise GradwireError(
                    "This hold is already inside dense_gradients(). Do not nest it."
                )
            places = {place: slot.name for slot in slots(self._model) for place in slot.places}
            self._claim.read_dense = read
            for parameter in self._parameters():
                parameter.has_new_gradient = False
                parameter.combine_claims()
        try:
            yield dense
        finally:
            for parameter in (parameters := self._parameters()):
                parameter.report_dense_gradient()
            self._claim.read_dense = None
            for parameter in parameters:
                parameter.combine_claims()
                parameter.mask_gradient()

    @contextmanager
    def _changing(self, method: str) -> Iterator[None]:
        if not self.active:
            raise GradwireError(f"Cannot call {method}() on a hold that was removed. Hold again.")
        with registry.changing(self._model, self._claim):
            yield

    def _parameters(self) -> list[HeldParameter]:
        return list(self._claim.parameters)

    def _moved(self) -> list[str]:
        """Name the parameters whose held entries an optimizer of copies has moved."""
        held = self._claim.parameters
        return [p.name for p in held if p.held and p.copy_detector.has_moved(p.tensor, p.held)]

    def _hold(
        self,
        masks: Mapping[Slot, EntryMask],
        saved: Mapping[Slot, list[SavedValues]] | None = None,
        removing: bool = False,
    ) -> None:
        """Hold `masks` instead. `saved` is not `None` when they come from `load_state_dict`."""
        self._check(masks, removing)
        wanted: dict[HeldParameter, Slot | None] = {registry.register(slot): slot for slot in masks}
        wanted |= {parameter: None for parameter in self._parameters() if parameter not in wanted}
        released = []
        for parameter, slot in wanted.items():
            parameter.report_dense_gradient()
            pruned = parameter.pruned
            given = saved.get(slot, ()) if saved and slot else ()
            if slot and not self._begun:
                parameter.pending_gradient.save(self._claim, parameter.tensor.grad, masks[slot])
            parameter.set_claim(self._claim, masks[slot] if slot else None, given)
            if removing:
                parameter.pending_gradient.restore(
                    self._claim, parameter.tensor.grad, parameter.claims
                )
            parameter.mask_gradient()
            parameter.copy_detector.reset()
            if (
                self._claim.kind == "prune"
                and parameter.fits
                and (free := minus(pruned, parameter.pruned))
            ):
                if saved is None:
                    released.append((parameter.tensor, free))
                    parameter.loaded = None
                else:
                    loading.restore_loaded(parameter, free)
        if released:
            momentum.clear(released, search=not self._searched_for_optimizers)
            self._searched_for_optimizers = True

    def _check(self, masks: Mapping[Slot, EntryMask], removing: bool) -> None:
        """Raise, before anything has changed, if the hold cannot change to `masks`."""
        ablating = self._claim.kind == "ablate"
        if ablating or not removing:
            for parameter in [*self._parameters(), *filter(None, map(registry.find, masks))]:
                parameter.check_shape()
                if ablating and parameter.successors():  # its values would have nowhere to go
                    raise parameter.reparametrized_error()
        for slot in masks:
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
        masks = [parameter.claims[self._claim] for parameter in self._parameters()]
        held = f"{sum(mask.count() for mask in masks):,} entries of {len(masks)} parameters"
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
