"""Collect the statistics of one backward pass, and reduce them to one table."""

from collections.abc import Collection, Hashable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradwire.module_io.inplace.shared_outputs import ViewOfBase
from gradwire.torch_compat.autograd import is_node_of
from gradwire.torch_compat.tensors import version
from gradwire.watching import measure
from gradwire.watching.layers import LayerInfo
from gradwire.watching.measure import COUNT, NON_FINITE, PEAK, SQUARES, Moments
from gradwire.watching.observations import (
    ForwardObservations,
    LayerSide,
    Observation,
    first_flagged,
    in_order,
)


class BackwardObservations:
    """The statistics of every gradient that one watched backward has produced so far."""

    def __init__(self, scale: Tensor | None) -> None:
        self.scale = scale
        """The factor that a `GradScaler` put on the loss."""
        self.edges: list[Observation] = []
        """The gradients of layers' inputs and outputs."""
        self.parameters: dict[Hashable, Observation] = {}
        self.unit_peaks: dict[int, Tensor | None] = {}
        """By layer, each unit's largest output gradient. `None` if no unit's is zero."""
        self.rows: dict[int, int] = {}
        """By layer, how many examples or positions those peaks were taken over."""
        self.zero_initialized: list[tuple[Collection[int], Tensor]] = []
        self.has_fp16 = self.compiled = self.reached_parameters = False
        self.device = torch.device("cpu")
        self._clock = 0
        self._graph: Node | None = None
        self._last: tuple[Tensor, int, list[Node | None], Moments] | None = None

    def add_edge(self, layer: LayerInfo, side: LayerSide, grad: Tensor, node: Node) -> None:
        """Add the gradient of a layer's input or output, which is passing through `node`."""
        # A layer's input is usually the previous layer's output, so most gradients come twice.
        # Reuse the moments only if no other node ran in between: a custom kernel can overwrite
        # a gradient without bumping its version.
        last = self._last
        if last and last[0] is grad and last[1] == version(grad) and node in last[2]:
            moments = last[3]
        else:
            moments = self._measure(grad)
        self._last = (grad, version(grad), _next_nodes(node), moments)
        self._clock += 1
        self._add(layer, side, grad, moments, 0)

    def add_compiled_edge(
        self, layer: LayerInfo, side: LayerSide, grad: Tensor, graph: Node, position: int
    ) -> None:
        """Add a gradient from a compiled graph. `position` is its tensor's place in the forward."""
        self.compiled = True
        if graph is not self._graph:
            self._graph, self._clock = graph, self._clock + 1
        self._add(layer, side, grad, self._measure(grad), -position)

    def add_parameter(self, key: Hashable, layers: Collection[int], grad: Tensor) -> None:
        """Add a parameter's gradient, in place of any earlier one under the same key."""
        self._clock += 1
        moments = self._measure(grad)
        self.parameters[key] = Observation((self._clock, 0), layers, LayerSide.PARAM_GRAD, moments)

    def check_zero_weight(self, key: Hashable, weight: Tensor, routed: bool) -> None:
        """Note whether a weight starts at zero and is going to learn, as LoRA's `B` does.

        A routed weight counts without a gradient, since its examples may come in a later batch.
        """
        _, layers, _, moments = self.parameters[key]
        # FSDP may have freed the weight's memory by now.
        if (values := measure.local_values(weight)[0]).untyped_storage().size():
            learns = routed or moments[PEAK] != 0
            self.zero_initialized.append((layers, (values.count_nonzero() == 0) & learns))

    def _measure(self, grad: Tensor) -> Moments:
        if self.device.type == "cpu":
            self.device = grad.device
        self.has_fp16 |= grad.dtype == torch.float16
        return measure.moments(grad)

    def _add(
        self, layer: LayerInfo, side: LayerSide, grad: Tensor, moments: Moments, order: int
    ) -> None:
        self.edges.append(Observation((self._clock, order), (layer.index,), side, moments))
        if side is LayerSide.GRAD_OUTPUT:
            self._note_units(layer, grad, moments)

    def _note_units(self, layer: LayerInfo, grad: Tensor, moments: Moments) -> None:
        axis, index = layer.unit_axis, layer.index
        plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_nested
        if axis is None or not plain or not -grad.ndim <= axis < grad.ndim or not grad.numel():
            return
        peaks = measure.unit_peaks(grad, axis, moments)
        if index in self.unit_peaks and peaks is not None:  # the layer was called several times
            before = self.unit_peaks[index]
            peaks = None if before is None or before.shape != peaks.shape else before + peaks
        self.unit_peaks[index] = peaks
        self.rows[index] = self.rows.get(index, 0) + grad.numel() // grad.shape[axis]

    def tabulate(self, layers: int, forwards: ForwardObservations) -> tuple[Tensor, Tensor]:
        """Return the moments by layer and side, and the `(layer, side)` of the first bad tensor.

        The second is meaningless unless some gradient is non-finite.
        """
        seen = in_order([*self.edges, *self.parameters.values()])
        values = measure.stacked([observation.value for observation in seen], self.device)
        pairs = [(at, 3 * layer + s.side) for at, s in enumerate(seen) for layer in s.layers]
        sources, cells = measure.to_device(pairs, self.device).unbind(1)
        spread = values[sources]
        table = values.new_zeros(3 * layers, COUNT + 1).index_add_(0, cells, spread)
        peaks = values.new_zeros(3 * layers).scatter_reduce_(0, cells, spread[:, PEAK], "amax")
        table[:, PEAK] = torch.where(table[:, SQUARES].isnan(), torch.nan, peaks)
        origin = first_flagged(seen, values[:, NON_FINITE] > 0)
        return table.view(layers, 3, -1), forwards.origin(origin, layers)


def _next_nodes(node: Node) -> list[Node | None]:
    """Return the next node, and those after it for as long as they only pass a view through."""
    nodes = [node.next_functions[0][0]]
    while (last := nodes[-1]) is not None and is_node_of(last, ViewOfBase):
        nodes.append(last.next_functions[0][0])
    return nodes
