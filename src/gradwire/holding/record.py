"""All that the holds on one tensor ask of it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradwire.core import entries
from gradwire.core.entry_mask import EntryMask
from gradwire.core.errors import GradwireError
from gradwire.core.shards import gathered, is_sharded
from gradwire.core.slots import parameter_at
from gradwire.holding.stash import Stash, minus, union
from gradwire.holding.strays import Witness
from gradwire.holding.withheld import Withheld
from gradwire.torch_compat.dynamo import uncompiled
from gradwire.torch_compat.tensors import is_view, reconnect_hooks

Kind: TypeAlias = Literal["freeze", "prune", "ablate"]


@dataclass(eq=False)
class Claim:
    """One hold, as its records know it."""

    kind: Kind
    reader: Callable[["Record", Tensor], None] | None = None
    """While set, this hold leaves gradients dense, and they are shown to it before masking."""


class Record:
    """The claims on one tensor, the values set aside from it, and the hook on its gradient."""

    def __init__(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
        self.tensor, self.name, self.shape = tensor, name, shape
        self.places: list[tuple[nn.Module, str]] = []
        self.claims: dict[Claim, EntryMask] = {}
        self.saved: Stash | None = None
        """The values that the ablated entries will get back."""
        self.loaded: Stash | None = None
        """What the last checkpoint had where entries are held at zero, until the next step."""
        self.load: object | None = None
        """Identifies the load that `loaded` came from, until `saved` has been settled."""
        self.fresh = False
        """Whether a backward has brought a gradient since `.grad` was last masked."""
        self.witness, self.withheld = Witness(), Withheld()
        self._hook: RemovableHandle | None = None
        self.derive()

    def derive(self) -> None:
        """Work out what the claims add up to."""
        self.frozen = self._of("freeze")
        self.pruned = self._of("prune")
        self.ablated = self._of("ablate")
        self.zeros = union([self.pruned, self.ablated])
        self.held = self.masked = union([self.frozen, self.zeros])
        if any(claim.reader for claim in self.claims):
            self.masked = union(c for claim, c in self.claims.items() if not claim.reader)

    def _of(self, kind: Kind) -> EntryMask | None:
        return union(cover for claim, cover in self.claims.items() if claim.kind == kind)

    @property
    def fits(self) -> bool:
        """Whether the tensor still has the shape that the claims were made for."""
        return self.tensor.shape == self.shape

    def check(self) -> None:
        """Raise if the parameter was resized."""
        if not self.fits:
            kept = " Its ablated values are safe until it has its old shape again."
            raise GradwireError(
                f"Held parameter {self.name!r} changed shape from {self.shape} to "
                f"{tuple(self.tensor.shape)}. Remove the hold before resizing, then hold again."
                + (kept if self.saved else "")
            )

    def successors(self) -> list[Tensor]:
        """List the parameters that have taken over from the tensor, as under weight norm."""
        found: list[Tensor] = [
            parameter
            for module, attribute in self.places
            if parameter_at(module, attribute) is None
            for name, parameter in module.named_parameters()
            if name.startswith((f"{attribute}_", f"parametrizations.{attribute}."))
        ]
        return [] if any(parameter is self.tensor for parameter in found) else found

    def reparametrized(self) -> GradwireError:
        """Return the error for a tensor that has `successors`."""
        return GradwireError(
            f"Held parameter {self.name!r} was reparametrized, so its entries now come from "
            "other parameters. Undo that, remove the hold, reparametrize, then hold those."
        )

    def set(self, claim: Claim, cover: EntryMask | None, given: Iterable[Stash] = ()) -> None:
        """Change one claim and the tensor with it. `given` are values for an ablation to keep."""
        if cover is None:
            self.claims.pop(claim, None)
        else:
            self.claims[claim] = cover
        self.derive()
        if not self.fits:
            return
        if claim.kind == "ablate":
            self._set_aside(list(given))
        if claim.kind != "freeze":
            self.zero()
            # A pending backward that needs the old values must fail, not use the new ones.
            torch.autograd.graph.increment_version(self.tensor)

    def _set_aside(self, given: list[Stash]) -> None:
        before = self.saved.cover if self.saved else None
        # Only reading the tensor needs the other ranks, so a release never waits for them.
        whole = gathered(self.tensor.detach()) if minus(self.ablated, before) else None
        if self.saved:
            whole = self.saved.over(whole)
        if whole is not None and (leaving := minus(before, self.ablated)):
            entries.assign_(self.tensor, leaving, whole)
        for stash in given:
            whole = stash.over(whole)
        self.saved = Stash.take(whole, self.ablated) if self.ablated and whole is not None else None

    def absorb(self, other: "Record") -> None:
        """Take on the claims of a record whose tensor this one has replaced."""
        for claim, cover in other.claims.items():
            if self.claims.setdefault(claim, cover) is not cover:
                self.claims[claim] = self.claims[claim] | cover
        self.derive()
        if self.saved and other.saved and self.ablated:
            self.saved = Stash.take(self.saved.over(other.saved.over()), self.ablated)
        self.saved = self.saved or other.saved

    def zero(self) -> None:
        """Zero the pruned and ablated entries."""
        if self.zeros and self.fits:
            entries.zero_(self.tensor, self.zeros)

    def show_grad(self) -> None:
        """Show a gradient that was left dense to the holds that asked for it."""
        if self.fresh and (grad := self.tensor.grad) is not None:
            for claim in self.claims:
                if claim.reader:
                    claim.reader(self, grad)

    def mask_grad(self) -> None:
        """Zero the held entries of the gradient that the tensor has now."""
        self.fresh, grad = False, self.tensor.grad
        if grad is None or self.held is None or grad.shape != self.shape:
            return
        self.withheld.check(grad)
        if is_sharded(grad) or (not grad.is_sparse and is_view(grad) and all(grad.stride())):
            entries.zero_(grad, self.held)
        else:  # autograd can leave one storage in the `.grad` of two parameters
            with torch.inference_mode(False), torch.enable_grad():  # it may be differentiated
                self.tensor.grad = entries.zeroed(grad, self.held)
        self.withheld.accept(self.tensor.grad)

    def hook(self) -> None:
        """Mask each gradient as it arrives, even if the tensor does not yet require any."""
        self.unhook()
        tensor = self.tensor
        if tensor.is_inference() or not (tensor.is_floating_point() or tensor.is_complex()):
            return
        record, required = weakref.ref(self), tensor.requires_grad
        tensor.requires_grad_(True)
        try:
            reconnect_hooks(tensor)
            if is_sharded(tensor):  # FSDP2 runs no other kind of hook
                self._hook = tensor.register_post_accumulate_grad_hook(
                    lambda _: _mask_accumulated(record())
                )
            else:
                mask = torch.utils.hooks.unserializable_hook(lambda g: _mask_arriving(record(), g))
                self._hook = tensor.register_hook(mask)
        finally:
            tensor.requires_grad_(required)

    def unhook(self) -> None:
        """Undo `hook`."""
        if self._hook is not None:
            self._hook.remove()


def _to_mask(record: Record | None, grad: Tensor | None) -> EntryMask | None:
    if record is None or grad is None:
        return None
    record.check()
    record.fresh = record.witness.trained = True
    record.withheld.check(record.tensor.grad, arriving=True)
    return record.masked


@uncompiled
def _mask_arriving(record: Record | None, grad: Tensor) -> Tensor | None:
    return entries.zeroed(grad, cover) if (cover := _to_mask(record, grad)) else None


@uncompiled
def _mask_accumulated(record: Record | None) -> None:
    grad = None if record is None else record.tensor.grad
    if grad is not None and (cover := _to_mask(record, grad)):
        entries.zero_(grad, cover)
