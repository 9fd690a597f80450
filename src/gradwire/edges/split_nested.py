"""Split any layer's gradient by going back through its graph twice."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import get_gradient_edge

from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError
from gradwire.core.private.aliasing import keeps_graph, next_node_number, node_number
from gradwire.edges.boundary import cross
from gradwire.edges.detours import detour
from gradwire.edges.labels import Label
from gradwire.edges.lens import call_through
from gradwire.edges.nests import Key, index_of
from gradwire.edges.nodes import Back, edge
from gradwire.edges.params import ParameterEdges
from gradwire.edges.saved import Saved
from gradwire.edges.station import Station
from gradwire.edges.visit import Visit, each_once


def run(
    station: Station,
    back_for: Callable[[Key, Tensor], Back],
    proceed: Proceed,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call the layer on aliases, and stand one node for its whole graph."""
    frame = ParameterEdges(station.module, station.label, lambda key, parameter: _whole)
    visit = _Nested(station.label, frame, back_for)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with visit.saved.collecting():
            return call_through(frame, proceed, args, kwargs)

    return cross(visit, call, args, kwargs)


def _whole(grad: Tensor) -> Tensor:
    return grad


class _Nested(Visit):
    def __init__(
        self, label: Label, frame: ParameterEdges, back_for: Callable[[Key, Tensor], Back]
    ) -> None:
        self.label, self.back_for, self.module = label, back_for, next(iter(frame.owners))
        self.parameters, self.stand_ins = frame.sources, frame.aliases  # filled as the layer runs
        self.start, self.saved = next_node_number(), Saved()
        self.sources: list[Tensor] = []
        self.ends: list[Any] = []

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        def change(key: Key, tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            alias = edge(tensor, _whole)
            self.sources.append(edge(tensor, _whole))  # its history now, whatever comes in place
            self.ends.append(get_gradient_edge(alias))
            return alias

        self.given, self.aliases = tensors, each_once(keys, tensors, change)
        return self.aliases

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        if not any(p.requires_grad for p in self.module.parameters()):
            return tensors
        ends = [*self.ends, *map(get_gradient_edge, self.stand_ins)]
        own = [at for at, t in enumerate(tensors) if t.requires_grad and index_of(t, tensors) == at]
        outputs = [tensors[at] for at in own]
        # An input that the layer changed in place has its history from its alias.
        inside = [t if (at := index_of(t, self.given)) < 0 else self.aliases[at] for t in outputs]
        roots = [get_gradient_edge(tensor) for tensor in inside]
        self._check([root.node for root in roots], {end.node for end in ends})
        backs = [self.back_for(keys[at], tensors[at]) for at in own]
        inner = (roots, backs, ends[: len(self.ends)], ends[len(self.ends) :], self.saved)
        done = _Twice.apply(inner, outputs, *self.sources, *self.parameters) if own else ()
        return [t if (at := index_of(t, outputs)) < 0 else done[at] for t in tensors]

    def _check(self, pending: list[Any], seen: set[Any]) -> None:
        """Refuse a graph that has other ends than our aliases: they would get no gradient."""
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if not node.next_functions or node_number(node) < self.start:
                raise GradwireError(
                    f"{self.label} uses a tensor that needs a gradient and is neither one of its "
                    "arguments nor read from its own parameters in the forward, so "
                    "outputs_for_params cannot tell which gradient it should get. Pass it as an "
                    "argument; for weight norm, use torch.nn.utils.parametrizations."
                )
            pending.extend(behind for behind, _ in node.next_functions)


class _Twice(Function):
    @staticmethod
    def forward(ctx: Any, inner: Any, outputs: list[Tensor], *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.inner = inner
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if ctx.inner is None:
            raise GradwireError(
                "A second backward reached a layer whose graph the first one freed. Pass "
                "retain_graph=True to the first."
            )
        roots, backs, inputs, parameters, saved = ctx.inner
        arrived = [(r, b, g) for r, b, g in zip(roots, backs, grads, strict=True) if g is not None]
        starts = [root for root, _, _ in arrived]
        with saved.unpacked():
            to_inputs = detour(starts, inputs, [grad for _, _, grad in arrived])
            to_parameters = detour(starts, parameters, [back(grad) for _, back, grad in arrived])
        if not keeps_graph():
            ctx.inner = None  # frees the layer's graph, unless a second derivative still needs it
        return None, None, *to_inputs, *to_parameters
