"""See each parameter's gradient as one backward delivers it, apart from what `.grad` holds."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gradwire.core.private.aliasing import unobserved
from gradwire.core.private.tensors import reconnect_hooks
from gradwire.core.private.watching import is_last_hook
from gradwire.core.shards import is_sharded
from gradwire.watching.layers import Member


class Tap:
    """The hook on one tensor, which may go by several names in several layers."""

    def __init__(self, tensor: Tensor, deliver: Callable[["Tap", Tensor], None]) -> None:
        self.tensor, self.deliver = weakref.ref(tensor), deliver
        self.layers: set[int] = set()
        self.names: set[str] = set()
        self.handle: Any = None
        self.in_pieces = self.arrived = False
        self.start_step()

    def start_step(self) -> None:
        """Forget the pieces of the last gradient."""
        self.kept: Tensor | None = None
        self.pieces, self.from_nothing = 0, False

    def hook(self, tensor: Tensor) -> None:
        """Stand behind the tensor's other hooks, so as to see what they leave."""
        if self.handle is None or not is_last_hook(tensor, self.handle.id):
            self.unhook()
            self.handle = tensor.register_hook(_arrival(self))
        reconnect_hooks(tensor)

    def unhook(self) -> None:
        """Remove the hook."""
        if self.handle is not None:
            self.handle.remove()

    def so_far(self, piece: Tensor, first_step: bool) -> Tensor | None:
        """Return the step's gradient up to this piece, or `None` if an earlier piece is lost.

        Reentrant checkpoints deliver a shared parameter's gradient once for each segment. Keeping
        every piece would double the gradients' memory, so only those known to be needed are kept.
        """
        tensor = self.tensor()
        accumulated = None if tensor is None else tensor.grad
        self.pieces += 1
        if self.pieces == 1:
            self.from_nothing, whole = accumulated is None, piece
        else:
            self.in_pieces = True
            before = accumulated if self.kept is None and self.from_nothing else self.kept
            if before is None:
                self.from_nothing = False
                return None
            whole = piece + before if before.is_sparse else before + piece
        if self.in_pieces or (first_step and not self.from_nothing):
            self.kept = whole.detach()
        return whole


def _arrival(tap: Tap) -> Callable[[Tensor | None], None]:
    def arrived(grad: Tensor | None) -> None:
        if grad is not None:
            tap.arrived = True
            tap.deliver(tap, grad)

    hook: Callable[[Tensor | None], None] = unserializable_hook(arrived)
    return hook


class Taps:
    """Keeps a hook on whichever tensors are the watched layers' parameters."""

    def __init__(self, members: list[Member], deliver: Callable[[Tap, Tensor], None]) -> None:
        self.members, self.deliver = members, deliver
        self.taps: dict[int, Tap] = {}

    def check(self, member: Member) -> None:
        """Hook again if the layer has a new tensor, as it has once FSDP gathers its shards."""
        with unobserved():
            if any(self._tap(tensor) is None for _, tensor in _trainable(member)):
                self.refresh(reorder=False)

    def refresh(self, reorder: bool = True) -> None:
        """Hook every trainable parameter. `reorder` is unsafe while a tensor's hooks run."""
        self.taps = {key: tap for key, tap in self.taps.items() if tap.tensor() is not None}
        for member in self.members:
            for name, tensor in _trainable(member):
                tap = self._tap(tensor)
                if tap is None:
                    tap = self.taps[id(tensor)] = Tap(tensor, self.deliver)
                if reorder or tap.handle is None:
                    tap.hook(tensor)
                tap.layers.add(member.layer.index)
                tap.names.add(name)

    def start_step(self) -> None:
        """Forget the pieces of the last gradients."""
        for tap in self.taps.values():
            tap.start_step()

    def take_arrivals(self) -> set[str]:
        """Return the names that any backward, watched or not, has reached since the last call."""
        names = {name for tap in self.taps.values() if tap.arrived for name in tap.names}
        for tap in self.taps.values():
            tap.arrived = False
        return names

    def sharded(self) -> bool:
        """Whether any parameter is split across ranks."""
        return any((t := tap.tensor()) is not None and is_sharded(t) for tap in self.taps.values())

    def remove(self) -> None:
        """Remove every hook, for good."""
        for tap in self.taps.values():
            tap.unhook()
        self.taps, self.members = {}, []

    def _tap(self, tensor: Tensor) -> Tap | None:
        tap = self.taps.get(id(tensor))
        return tap if tap is not None and tap.tensor() is tensor else None


def _trainable(member: Member) -> Iterable[tuple[str, Tensor]]:
    # While a rule on parameters runs, their places hold aliases, which are not leaves.
    return ((n, t) for n, t in member.parameters() if t.requires_grad and t.is_leaf)
