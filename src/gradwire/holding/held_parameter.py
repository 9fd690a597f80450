"""One held tensor: which entries each hold names, their saved values, and its gradient."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask, minus, union
from gradwire.core.errors import GradwireError
from gradwire.core.shards import gathered, is_sharded
from gradwire.core.slots import parameter_at
from gradwire.holding.copy_detection import CopyDetector
from gradwire.holding.pending_gradients import PendingGradient
from gradwire.holding.saved_values import SavedValues
from gradwire.torch_compat.dynamo import uncompiled
from gradwire.torch_compat.tensors import is_view, reconnect_hooks

Kind: TypeAlias = Literal["freeze", "prune", "ablate"]


@dataclass(eq=False)
class Claim:
    """Identifies a hold to its parameters, which must not keep the `Hold` and its model alive."""

    kind: Kind
    read_dense: Callable[["HeldParameter", Tensor], None] | None = None
    """Set inside `dense_gradients()`: it gets each `.grad` before this hold's mask is applied."""
    parameters: "weakref.WeakKeyDictionary[HeldParameter, None]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """The parameters that have this claim, as an ordered set."""


class HeldParameter:
    """One tensor with all the holds on it. Tied parameters share one."""

    def __init__(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
        self.tensor, self.name, self.shape = tensor, name, shape
        self.places: list[tuple[nn.Module, str]] = []
        """Each `(module, attribute)` that the tensor is in."""
        self.claims: dict[Claim, EntryMask] = {}
        self.saved: SavedValues | None = None
        """The values that the ablated entries will get back."""
        self.loaded: SavedValues | None = None
        """What the last checkpoint had where entries are held at zero, until the next step."""
        self.has_new_gradient = False
        """Whether a backward has brought a gradient since the last step or `mask_gradient`."""
        self.copy_detector = CopyDetector()
        self.pending_gradient: PendingGradient[Claim] = PendingGradient()
        self._hook: RemovableHandle | None = None
        self.combine_claims()

    def combine_claims(self) -> None:
        """Recompute the unions of the claims. Each is `None` if it has no entries."""
        self.frozen = self._of("freeze")
        self.pruned = self._of("prune")
        self.ablated = self._of("ablate")
        self.zeros = union([self.pruned, self.ablated])
        self.held = self.hook_mask = union([self.frozen, self.zeros])
        if any(claim.read_dense for claim in self.claims):
            self.hook_mask = union(c for claim, c in self.claims.items() if not claim.read_dense)

    def _of(self, kind: Kind) -> EntryMask | None:
        return union(mask for claim, mask in self.claims.items() if claim.kind == kind)

    @property
    def fits(self) -> bool:
        """Whether the tensor still has the shape that the claims were made for."""
        return self.tensor.shape == self.shape

    def check_shape(self) -> None:
        """Raise if the parameter was resized."""
        if not self.fits:
            kept = " Its ablated values are safe until it has its old shape again."
            raise GradwireError(
                f"Held parameter {self.name!r} changed shape from {self.shape} to "
                f"{tuple(self.tensor.shape)}. Remove the hold before resizing, then hold again."
                + (kept if self.saved else "")
            )

    def successors(self) -> list[Tensor]:
        """List the parameters that a reparametrization, such as weight norm, made from this."""
        found: list[Tensor] = [
            parameter
            for module, attribute in self.places
            if parameter_at(module, attribute) is None
            for name, parameter in module.named_parameters()
            if name.startswith((f"{attribute}_", f"parametrizations.{attribute}."))
        ]
        return [] if any(parameter is self.tensor for parameter in found) else found

    def reparametrized_error(self) -> GradwireError:
        """Return the error for a tensor that has `successors`."""
        return GradwireError(
            f"Held parameter {self.name!r} was reparametrized, so its entries now come from "
            "other parameters. Undo that, remove the hold, reparametrize, then hold those."
        )

    def set_claim(
        self, claim: Claim, mask: EntryMask | None, given: Iterable[SavedValues] = ()
    ) -> None:
        """Change one hold's entries, and zero or restore the tensor's values to match.

        `given` comes from a saved ablation, and replaces the values that it would give back.
        """
        if mask is None:
            self.claims.pop(claim, None)
            claim.parameters.pop(self, None)
        else:
            self.claims[claim], claim.parameters[self] = mask, None
        self.combine_claims()
        if not self.fits:
            return
        if claim.kind == "ablate":
            self._update_saved(list(given))
        if claim.kind != "freeze":
            self.zero()
            # A pending backward that needs the old values must fail, not use the new ones.
            torch.autograd.graph.increment_version(self.tensor)

    def _update_saved(self, given: list[SavedValues]) -> None:
        """Save the values of newly ablated entries, and put back those of released ones."""
        before = self.saved.mask if self.saved else None
        # Gather only if entries are added, so that a release never waits for other ranks.
        whole = gathered(self.tensor.detach()) if minus(self.ablated, before) else None
        if self.saved:
            whole = self.saved.to_full(whole)
        if whole is not None and (leaving := minus(before, self.ablated)):
            entries.assign_(self.tensor, leaving, whole)
        for saved in given:
            whole = saved.to_full(whole)
        self.saved = (
            SavedValues.take(whole, self.ablated) if self.ablated and whole is not None else None
        )

    def inherit(self, other: "HeldParameter") -> None:
        """Take on the claims and saved values of a parameter that this one replaces."""
        for claim, mask in other.claims.items():
            claim.parameters[self] = None
            if self.claims.setdefault(claim, mask) is not mask:
                self.claims[claim] = self.claims[claim] | mask
        self.combine_claims()
        if self.saved and other.saved and self.ablated:
            self.saved = SavedValues.take(self.saved.to_full(other.saved.to_full()), self.ablated)
        self.saved = self.saved or other.saved

    def zero(self) -> None:
        """Zero the pruned and ablated entries."""
        if self.zeros and self.fits:
            entries.zero_(self.tensor, self.zeros)

    def report_dense_gradient(self) -> None:
        """Pass a new `.grad` to the holds that are inside `dense_gradients()`."""
        if self.has_new_gradient and (grad := self.tensor.grad) is not None:
            for claim in self.claims:
                if claim.read_dense:
                    claim.read_dense(self, grad)

    def mask_gradient(self) -> None:
        """Zero the held entries of the gradient that the tensor has now."""
        self.has_new_gradient, grad = False, self.tensor.grad
        if grad is None or self.held is None or grad.shape != self.shape:
            return
        self.pending_gradient.drop_if_changed(grad)
        # FSDP2 and the buckets of DDP keep using a gradient's memory, so those are edited in place.
        if is_sharded(grad) or (not grad.is_sparse and is_view(grad) and all(grad.stride())):
            entries.zero_(grad, self.held)
        else:  # not in place: autograd can give two parameters the same storage as `.grad`
            with torch.inference_mode(False), torch.enable_grad():  # it may be differentiated
                self.tensor.grad = entries.zeroed(grad, self.held)
        self.pending_gradient.accept_change(self.tensor.grad)

    def register_hook(self) -> None:
        """Mask each gradient as it arrives, even if the tensor does not yet require any."""
        self.remove_hook()
        tensor = self.tensor
        if tensor.is_inference() or not (tensor.is_floating_point() or tensor.is_complex()):
            return
        reference, required = weakref.ref(self), tensor.requires_grad
        tensor.requires_grad_(True)
        try:
            reconnect_hooks(tensor)
            if is_sharded(tensor):  # FSDP2 runs no other kind of hook
                self._hook = tensor.register_post_accumulate_grad_hook(
                    lambda _: _mask_accumulated(reference())
                )
            else:
                hook = unserializable_hook(lambda grad: _mask_arriving(reference(), grad))
                self._hook = tensor.register_hook(hook)
        finally:
            tensor.requires_grad_(required)

    def remove_hook(self) -> None:
        """Undo `register_hook`."""
        if self._hook is not None:
            self._hook.remove()


def _note_gradient(parameter: HeldParameter | None, grad: Tensor | None) -> EntryMask | None:
    """Note that a backward has brought `grad`, and return the entries to zero in it."""
    if parameter is None or grad is None:
        return None
    parameter.check_shape()
    parameter.has_new_gradient = parameter.copy_detector.got_gradient = True
    parameter.pending_gradient.drop_if_changed(parameter.tensor.grad, accumulating=True)
    return parameter.hook_mask


@uncompiled
def _mask_arriving(parameter: HeldParameter | None, grad: Tensor) -> Tensor | None:
    return entries.zeroed(grad, mask) if (mask := _note_gradient(parameter, grad)) else None


@uncompiled
def _mask_accumulated(parameter: HeldParameter | None) -> None:
    grad = None if parameter is None else parameter.tensor.grad
    if grad is not None and (mask := _note_gradient(parameter, grad)):
        entries.zero_(grad, mask)
