"""Split any layer's gradient by running it twice: for its parameters, then for its inputs.

Routing and `torch.compile` see nothing but plain ops this way.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError
from gradwire.core.open_batches import OPEN, apply_identity
from gradwire.core.private import stores
from gradwire.core.private.aliasing import unobserved
from gradwire.core.private.tracing import OLD_DYNAMO, assert_on_device
from gradwire.edges.lens import Frame, call_through
from gradwire.edges.nests import Key, find, find_in_call, index_of, is_opaque, mirror, put
from gradwire.edges.nodes import Back, edge
from gradwire.edges.visit import each_once

_DIFFER = (
    "gave two different outputs for one input. Under routing and torch.compile, outputs_for_params "
    "runs a layer of this kind twice. Turn its dropout off, or run it eagerly without routing."
)


class _Mapped(Frame):
    def __init__(self, module: Any, store: str, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__(module)
        self.store, self.change = store, change
        self.sources: list[Tensor] = []
        self.results: list[Tensor] = []

    def stand_in(self, key: Key, tensor: Tensor) -> Tensor:
        at = index_of(tensor, self.sources)
        if at < 0:
            self.sources.append(tensor)
            self.results.append(self.change(tensor))
        return self.results[at]

    def forget(self) -> None:
        self.sources, self.results = [], []


class _Cut(Function):
    """Like `detach`, but routing still knows the parameter, and so can silence it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.zeros_like(grad)


class _Share(Function):
    """Adds nothing to a sum, not even to -0.0, but takes its gradient through a rule."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, back: Back) -> Tensor:
        ctx.back = back
        return torch.full_like(tensor, -0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None


def _cut(tensor: Tensor) -> Tensor:
    if not OPEN.batches or not tensor.requires_grad:
        return tensor.detach()
    return apply_identity([tensor], lambda ts, whole: [_Cut.apply(ts[0])])[0]


def _first_order(grad: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        raise GradwireError(
            "outputs_for_params has no second derivative under routing. Leave out create_graph."
        )
    return grad


def run(
    station: Any,
    back_for: Callable[[Key, Tensor], Back],
    proceed: Proceed,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Return the layer's output: the run that reaches its inputs, plus a share of the other."""
    tracing, module = torch.compiler.is_dynamo_compiling(), station.module
    for value in (*args, *kwargs.values()):
        if is_opaque(value):
            raise GradwireError(
                f"Under routing and torch.compile, outputs_for_params runs {station.label} twice, "
                f"but it takes a {type(value).__name__}, whose state gradwire cannot copy. Pass "
                "tensors, or put the rule on another layer."
            )
    keys, given = find_in_call(args, kwargs)
    state = _attributes(station)
    spare = iter(each_once(keys, given, lambda key, tensor: tensor.detach().clone()))
    copied = mirror(args, spare), mirror(kwargs, spare)
    with nullcontext() if tracing else _same_draws(given):
        shadow = call_through(_Mapped(module, stores.BUFFERS, torch.clone), proceed, *copied)
    if any(t.requires_grad and index_of(t, state) < 0 for t in _attributes(station)):
        raise GradwireError(
            f"Under routing and torch.compile, outputs_for_params runs {station.label} twice, but "
            "it keeps a result as an attribute, which would get half of its gradients. Return that "
            "tensor from the layer."
        )
    output = call_through(_Mapped(module, stores.PARAMETERS, _cut), proceed, args, kwargs)
    (keys, outputs), shadows = find(output), find(shadow)[1]

    def join(key: Key, tensor: Tensor) -> Tensor:
        twin = shadows[index_of(tensor, outputs)]
        if not twin.requires_grad:
            return tensor
        _check(station, tensor, twin, index_of(tensor, given) >= 0)
        back = back_for(key, tensor)
        if tensor.requires_grad and not tracing:
            tensor = edge(tensor, _first_order)
        return tensor + apply_identity([twin], lambda ts, whole: [_Share.apply(ts[0], back)])[0]

    return put(output, iter(each_once(keys, outputs, join)))


def _attributes(station: Any) -> list[Tensor]:
    """List the tensors in a layer's own attributes."""
    module = station.module
    blind = OLD_DYNAMO and torch.compiler.is_dynamo_compiling()  # it cannot list a `__dict__`
    names = station.attributes if blind else stores.own_attributes(module)
    return find([getattr(module, name, None) for name in names])[1]


def _same_draws(tensors: list[Tensor]) -> Any:
    devices = {t.device for t in tensors if t.device.type not in ("cpu", "meta")}
    if not devices:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(list(devices), device_type=next(iter(devices)).type)


def _check(station: Any, output: Tensor, twin: Tensor, in_place: bool) -> None:
    if in_place:
        raise GradwireError(
            f"{station.label} works in place on its input, which outputs_for_params cannot follow "
            "under routing or torch.compile. Make it work out of place."
        )
    if torch.compiler.is_dynamo_compiling():
        assert_on_device(_agree(output, twin), f"A layer {_DIFFER}")
    elif not station.repeats:  # once only, as it waits for the device
        with unobserved():
            if not _agree(output, twin):
                raise GradwireError(f"{station.label} {_DIFFER}")
        station.repeats = True


def _agree(output: Tensor, twin: Tensor) -> Tensor:
    return torch.isclose(output.detach(), twin.detach(), 2e-2, 1e-3, equal_nan=True).all()
