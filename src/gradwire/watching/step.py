"""What one backward pass has shown, and its reduction to one table."""

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.aliasing import version
from gradwire.watching import measure
from gradwire.watching.layers import Layer
from gradwire.watching.measure import COUNT, NON_FINITE, PEAK, SQUARES, Moments
from gradwire.watching.sightings import Forwards, Side, Sighting, first_place, in_order


class Step:
    """The gradients of one backward."""

    def __init__(self, watched: bool, scale: Tensor | None = None) -> None:
        self.watched, self.scale = watched, scale
        self.edges: list[Sighting] = []
        self.parameters: dict[Hashable, Sighting] = {}
        self.units: dict[int, Tensor | None] = {}
        self.rows: dict[int, int] = {}
        self.waking: list[tuple[Collection[int], Tensor]] = []
        self.half = self.compiled = self.taught = False
        self.device = torch.device("cpu")
        self.visited: set[Any] = set()
        self._clock = 0
        self._graph: Any = None
        self._last: tuple[Tensor, int, list[Any], Moments] | None = None

    def see(self, layer: Layer, side: Side, grad: Tensor, node: Any) -> None:
        """Take the gradient that passes through `node`, on one of a layer's edges."""
        # One layer's input is mostly the last one's output, so each gradient comes twice. With
        # any other node in between, a kernel may have reused the tensor without saying so.
        last = self._last
        if last and last[0] is grad and last[1] == version(grad) and node in last[2]:
            moments = last[3]
        else:
            moments = self._measure(grad)
        self._last = (grad, version(grad), _edges_behind(node), moments)
        self._clock += 1
        self._add(layer, side, grad, moments, 0)

    def see_compiled(
        self, layer: Layer, side: Side, grad: Tensor, graph: Any, position: int
    ) -> None:
        """Take a gradient from a compiled graph, where its edge is at `position` in the forward."""
        self.compiled = True
        if graph is not self._graph:
            self._graph, self._clock = graph, self._clock + 1
        self._add(layer, side, grad, self._measure(grad), -position)

    def see_parameter(self, key: Hashable, layers: Collection[int], grad: Tensor) -> None:
        """Take a parameter's gradient."""
        self._clock += 1
        moments = self._measure(grad)
        self.parameters[key] = Sighting((self._clock, 0), layers, Side.PARAM_GRAD, moments)

    def see_weight(self, key: Hashable, weight: Tensor, routed: bool) -> None:
        """Note whether a weight is all zero, and has a gradient or waits for its route's turn."""
        _, layers, _, moments = self.parameters[key]
        # FSDP may have freed the weight's memory by now.
        if (values := measure.stored(weight)[0]).untyped_storage().size():
            learns = routed or moments[PEAK] != 0
            self.waking.append((layers, (values.count_nonzero() == 0) & learns))

    def _measure(self, grad: Tensor) -> Moments:
        if self.device.type == "cpu":
            self.device = grad.device
        self.half |= grad.dtype == torch.float16
        return measure.moments(grad)

    def _add(self, layer: Layer, side: Side, grad: Tensor, moments: Moments, rank: int) -> None:
        self.edges.append(Sighting((self._clock, rank), (layer.index,), side, moments))
        if side is Side.GRAD_OUTPUT:
            self._note_units(layer, grad, moments)

    def _note_units(self, layer: Layer, grad: Tensor, moments: Moments) -> None:
        axis, index = layer.unit_axis, layer.index
        plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_nested
        if axis is None or not plain or not -grad.ndim <= axis < grad.ndim or not grad.numel():
            return
        peaks = measure.unit_peaks(grad, axis, moments)
        if index in self.units and peaks is not None:  # the layer was called several times
            before = self.units[index]
            peaks = None if before is None or before.shape != peaks.shape else before + peaks
        self.units[index] = peaks
        self.rows[index] = self.rows.get(index, 0) + grad.numel() // grad.shape[axis]

    def fold(self, layers: int, forwards: Forwards) -> tuple[Tensor, Tensor]:
        """Return the moments by layer and side, and the `(layer, side)` of the first bad tensor.

        The second is meaningless unless some gradient is non-finite.
        """
        seen = in_order([*self.edges, *self.parameters.values()])
        values = measure.stacked([sighting.value for sighting in seen], self.device)
        pairs = [(at, 3 * layer + s.side) for at, s in enumerate(seen) for layer in s.layers]
        sources, cells = measure.sent(pairs, self.device).unbind(1)
        spread = values[sources]
        table = values.new_zeros(3 * layers, COUNT + 1).index_add_(0, cells, spread)
        peaks = values.new_zeros(3 * layers).scatter_reduce_(0, cells, spread[:, PEAK], "amax")
        table[:, PEAK] = torch.where(table[:, SQUARES].isnan(), torch.nan, peaks)
        origin = first_place(seen, values[:, NON_FINITE] > 0)
        return table.view(layers, 3, -1), forwards.origin(origin, layers)


def _edges_behind(node: Any) -> list[Any]:
    """Return the next node, and the one after it if that only ties an output to its memory."""
    behind = [node.next_functions[0][0]]
    while hasattr(behind[-1], "tether"):
        behind.append(behind[-1].next_functions[0][0])
    return behind
