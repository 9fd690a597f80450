"""The one door to a routed parameter. A gradient that comes any other way is refused."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import hook_first, run_early
from gradwire.core.private.modules import is_flattened, own_parameters
from gradwire.core.slots import Slot
from gradwire.routing.follow.rows import left_behind
from gradwire.routing.shares import Shares


class Leaf(NamedTuple):
    """The tag of a routed parameter. Its gradient goes to `target`, unless it is frozen."""

    shares: Shares
    target: Tensor | None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return left_behind(self, protocol)


class Guard:
    """Checks that what reaches a parameter is the very tensor that its gate sent."""

    def __init__(self, shares: Shares, excused: Callable[[Shares], bool]) -> None:
        self.shares, self.excused = shares, excused
        self.sent: dict[int, Tensor] = {}

    def __call__(self, grad: Tensor | None) -> None:
        # While `sent` holds the tensor, the engine cannot add another gradient into it.
        if grad is None or self.sent.pop(id(grad), None) is not None:
            return
        self.sent.clear()
        if self.excused(self.shares):
            return
        culprit = self.shares.unseen
        raise RoutingError(
            f"A gradient reached parameter {self.shares.name!r} by a path that the router did not "
            + (
                f"see: {culprit} uses it. Write that step with ordinary ops or gw.tap, or leave "
                "the parameter out of the regions; gw.mark_examples helps only with activations."
                if culprit
                else "see. Run the forward inside router.batch(...), and penalties or plain steps "
                "inside router.unrouted(). Gradients of this backward are incomplete: zero them."
            )
        )


class _Door(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, sent: dict[int, Tensor]) -> Tensor:
        ctx.sent = sent
        ctx.set_materialize_grads(False)
        nothing = torch.empty((), dtype=parameter.dtype, device=parameter.device)
        return nothing.expand(parameter.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None:
            ctx.sent[id(grad)] = grad
        return grad, None


class _Gate:
    """Serves every forward, so that all routed gradients of one backward arrive as one sum."""

    def __init__(self, tensor: Tensor, guard: Guard) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()
        self.kind = (tensor.dtype, tensor.shape, tensor.requires_grad)
        self.leaf = Leaf(guard.shares, None)
        self.unhook: Callable[[], None] = lambda: None
        if tensor.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():
                self.leaf = Leaf(guard.shares, _Door.apply(tensor, guard.sent))
            # DDP and FSDP reduce a layer's gradients as soon as its backward is done.
            run_early(self.leaf.target.grad_fn)  # type: ignore[union-attr]
            self.unhook = hook_first(tensor, guard)

    def serves(self, tensor: Tensor) -> bool:
        if tensor is not self.tensor or self.kind != (
            tensor.dtype,
            tensor.shape,
            tensor.requires_grad,
        ):
            return False
        target: Any = self.leaf.target
        if tensor.data_ptr() == self.address or target is None:
            return True
        # A conversion gives the parameter a new accumulator.
        self.address = tensor.data_ptr()
        with torch.inference_mode(False):
            node = torch.autograd.graph.get_gradient_edge(tensor).node
        return node is target.grad_fn.next_functions[0][0]


class Gates:
    """The gates of one slot. FSDP keeps two tensors in it by turns, and a load may untie it."""

    def __init__(self, slot: Slot, shares: Shares, excused: Callable[[Shares], bool]) -> None:
        self.slot, self.shares = slot, shares
        self.guard = Guard(shares, excused)
        self._gates: dict[tuple[int, type], _Gate] = {}

    def leaves(self) -> Iterator[tuple[Tensor, Leaf]]:
        """Yield each tensor that is in the slot now, with its tag."""
        for place, tensor in enumerate(self.slot.tensors()):
            if is_flattened(tensor):
                raise RoutingError(
                    f"Parameter {self.slot.name!r} cannot be routed: FullyShardedDataParallel "
                    "sends its gradient to a flat copy. Use fully_shard (FSDP2)."
                )
            key = (place, type(tensor))
            gate = self._gates.get(key)
            if gate is None or not gate.serves(tensor):
                if tuple(tensor.shape) != self.shares.shape:
                    raise RoutingError(
                        f"Parameter {self.slot.name!r} changed shape from {self.shares.shape} to "
                        f"{tuple(tensor.shape)} after gw.route. Remove the router and route again."
                    )
                if gate is not None:
                    gate.unhook()
                gate = self._gates[key] = _Gate(tensor, self.guard)
            yield tensor, gate.leaf

    def bound(self, key: str) -> bool:
        """Whether every tensor in the slot has a tag under `key` that can take a gradient."""
        for module, attribute in self.slot.places:
            leaf = getattr(own_parameters(module).get(attribute), key, None)
            if leaf is None or (type(leaf) is Leaf and leaf.target is None):
                return False
        return True

    def remove(self) -> None:
        """Stop guarding. Graphs that are pending still get their gradients through."""
        for gate in self._gates.values():
            gate.unhook()
        self._gates.clear()
