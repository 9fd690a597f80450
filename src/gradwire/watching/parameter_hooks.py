"""Hook parameters to see the gradient of one backward, without what `.grad` has accumulated."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradwire.core.shards import is_sharded
from gradwire.torch_compat.function_modes import no_torch_function
from gradwire.torch_compat.tensors import is_last_hook, reconnect_hooks
from gradwire.watching.layers import WatchedModule

Deliver = Callable[["GradientListener", Tensor], None]


class GradientListener:
    """The hook on one parameter. A tied one has several names, and is in several layers."""

    def __init__(self, tensor: Tensor, deliver: Deliver) -> None:
        self.tensor, self.deliver = weakref.ref(tensor), deliver
        self.layers: set[int] = set()
        self.names: set[str] = set()
        self.handle: RemovableHandle | None = None
        self.comes_in_pieces = self.arrived = False
        self.start_step()

    def start_step(self) -> None:
        """Forget the pieces of the last gradient."""
        self.running_sum: Tensor | None = None
        self.pieces, self.grad_was_none = 0, False

    def hook(self, tensor: Tensor) -> None:
        """Register as the tensor's last hook, to see the gradient after the others' changes."""
        if self.handle is None or not is_last_hook(tensor, self.handle.id):
            self.unhook()
            self.handle = tensor.register_hook(unserializable_hook(lambda grad: self._arrive(grad)))
        reconnect_hooks(tensor)

    def unhook(self) -> None:
        """Remove the hook."""
        if self.handle is not None:
            self.handle.remove()

    def _arrive(self, grad: Tensor | None) -> None:
        if grad is not None:
            self.arrived = True
            self.deliver(self, grad)

    def add_piece(self, piece: Tensor, first_step: bool) -> Tensor | None:
        """Return the sum of this step's pieces, or `None` if an earlier one was not kept.

        Reentrant checkpoints deliver a shared parameter's gradient once for each segment. Keeping
        every first piece would double the gradients' memory. So a sum is kept only for a parameter
        that has come in pieces before, or in the first step if `.grad` cannot stand in for it.
        """
        tensor = self.tensor()
        accumulated = None if tensor is None else tensor.grad
        self.pieces += 1
        if self.pieces == 1:
            self.grad_was_none, whole = accumulated is None, piece
        else:
            self.comes_in_pieces = True
            before = self.running_sum
            if before is None and self.grad_was_none:
                before = accumulated
            if before is None:
                self.grad_was_none = False
                return None
            whole = piece + before if before.is_sparse else before + piece
        if self.comes_in_pieces or (first_step and not self.grad_was_none):
            self.running_sum = whole.detach()
        return whole


class GradientListeners:
    """Keeps a hook on whichever tensors are the watched layers' parameters."""

    def __init__(self, members: list[WatchedModule], deliver: Deliver) -> None:
        self.members, self.deliver = members, deliver
        self.by_id: dict[int, GradientListener] = {}

    def check(self, member: WatchedModule) -> None:
        """Hook again if the layer has a new tensor, as it has once FSDP gathers its shards."""
        with no_torch_function():
            if any(self._listener_of(tensor) is None for _, tensor in _trainable(member)):
                self.refresh(reorder=False)

    def refresh(self, reorder: bool = True) -> None:
        """Hook every trainable parameter. `reorder` moves our hooks last: unsafe inside a hook."""
        self.by_id = {key: each for key, each in self.by_id.items() if each.tensor() is not None}
        for member in self.members:
            for name, tensor in _trainable(member):
                listener = self._listener_of(tensor)
                if listener is None:
                    listener = self.by_id[id(tensor)] = GradientListener(tensor, self.deliver)
                if reorder or listener.handle is None:
                    listener.hook(tensor)
                listener.layers.add(member.layer.index)
                listener.names.add(name)

    def start_step(self) -> None:
        """Forget the pieces of the last gradients."""
        for listener in self.by_id.values():
            listener.start_step()

    def take_arrivals(self) -> set[str]:
        """Return the names that any backward, watched or not, has reached since the last call."""
        names = {name for each in self.by_id.values() if each.arrived for name in each.names}
        for listener in self.by_id.values():
            listener.arrived = False
        return names

    def sharded(self) -> bool:
        """Whether any parameter is split across ranks."""
        tensors = (listener.tensor() for listener in self.by_id.values())
        return any(tensor is not None and is_sharded(tensor) for tensor in tensors)

    def remove(self) -> None:
        """Remove every hook, for good."""
        for listener in self.by_id.values():
            listener.unhook()
        self.by_id, self.members = {}, []

    def _listener_of(self, tensor: Tensor) -> GradientListener | None:
        listener = self.by_id.get(id(tensor))
        return listener if listener is not None and listener.tensor() is tensor else None


def _trainable(member: WatchedModule) -> Iterable[tuple[str, Tensor]]:
    # During a call with a `params=` rule, the module holds non-leaf aliases of its parameters.
    return ((n, t) for n, t in member.parameters() if t.requires_grad and t.is_leaf)
