"""Look at a module's outputs and edge gradients without copying or changing any."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradwire.core.calls import Depth, Proceed
from gradwire.core.private.aliasing import backward_id, transforming, will_run
from gradwire.edges.boundary import cross
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key, index_of
from gradwire.edges.nodes import Grads, edge
from gradwire.edges.station import Run, Station
from gradwire.edges.visit import Visit


class Observer(Protocol):
    """Sees one call. A gradient sequence has one entry for each distinct tensor, in order."""

    def forward(self, outputs: Sequence[Tensor]) -> None:
        """Take the output tensors as the call ends. Later ops may change them in place."""

    def grad_outputs(self, grads: Grads) -> None:
        """Take the gradients that arrive at the outputs, if any output needs one."""

    def grad_inputs(self, grads: Grads) -> None:
        """Take the gradients that the module sends to its inputs, if any input needs one."""


def observe(
    name: str, module: nn.Module, on_call: Callable[[], Observer | None]
) -> Callable[[], None]:
    """Show the module's calls to observers, outside all rules, and return what undoes that.

    `on_call()` runs as each call that records a graph starts, and may return `None` to skip it.
    Under a reentrant checkpoint that call is the recomputation. Calls inside a compiled graph or
    a `torch.func` transform are not seen. An observer must not keep the tensors that it is shown.
    """
    station = _Lookout(name, module, on_call)
    station.open()
    return station.close


class _Lookout(Station):
    def __init__(self, name: str, module: nn.Module, on_call: Callable[[], Observer | None]):
        super().__init__(name, module, Depth.CAPTURE)
        self.on_call = on_call

    def plan(self) -> Any:
        return True

    def perform(
        self, plan: Any, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if run is Run.SPARE or not torch.is_grad_enabled() or transforming():
            return proceed(args, kwargs)
        observer = self.on_call()
        if observer is None:
            return proceed(args, kwargs)
        return cross(_Look(self.label, observer), proceed, args, kwargs)


class _Look(Visit):
    strict = False

    def __init__(self, label: Label, observer: Observer) -> None:
        self.label, self.observer = label, observer

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        return _gathered(tensors, self.observer.grad_inputs)

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        self.observer.forward(_distinct(tensors))
        return _gathered(tensors, self.observer.grad_outputs)


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return [t for at, t in enumerate(tensors) if index_of(t, tensors) == at]


def _gathered(tensors: list[Tensor], deliver: Callable[[Grads], None]) -> list[Tensor]:
    distinct = _distinct(tensors)
    wanted = [at for at, tensor in enumerate(distinct) if tensor.requires_grad]
    if not wanted:
        return tensors
    gather = _Gather(len(distinct), deliver)
    aliases = list(distinct)
    for at in wanted:
        aliases[at] = edge(distinct[at], gather.taker(at), observes=True)
        if len(wanted) > 1:
            gather.expect(at, aliases[at].grad_fn)
    return [aliases[index_of(tensor, distinct)] for tensor in tensors]


class _Gather:
    """Delivers several edges' gradients at once.

    One node for all of them would make each backward run through the history of every one.
    """

    def __init__(self, count: int, deliver: Callable[[Grads], None]) -> None:
        self.deliver = deliver
        self.grads: list[Tensor | None] = [None] * count
        self.nodes: list[Any] = []
        self.backward, self.missing = -1, 0

    def taker(self, at: int) -> Callable[[Tensor], Tensor]:
        def take(grad: Tensor) -> Tensor:
            if not self.nodes:
                self.deliver([grad if i == at else None for i in range(len(self.grads))])
            return grad

        return take

    def expect(self, at: int, node: Any) -> None:
        self.nodes.append(weakref.ref(node))
        node.register_prehook(lambda grads: self._arrive(at, grads[0]))

    def _arrive(self, at: int, grad: Tensor | None) -> None:
        if self.backward != backward_id():
            self.backward = backward_id()
            self.missing = sum((node := ref()) is not None and will_run(node) for ref in self.nodes)
        self.grads[at] = grad
        self.missing -= 1
        if self.missing <= 0:
            grads, self.grads = self.grads, [None] * len(self.grads)
            if any(grad is not None for grad in grads):
                self.deliver(grads)
