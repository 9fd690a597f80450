"""A watcher's history, arranged for the questions that the findings ask."""

import math
from collections.abc import Sequence

from torch import Tensor

from gradwire.selection.where import enclosing
from gradwire.watching.figures import LayerReport, counted, label
from gradwire.watching.history import RECENT, History
from gradwire.watching.layers import LayerInfo
from gradwire.watching.observations import LayerSide


class Evidence:
    """The norms of a history, on the CPU. A norm is negative where there was no gradient."""

    def __init__(
        self, history: History, figures: dict[str, LayerReport], steps: list[int], series: Tensor
    ) -> None:
        self.history, self.figures = history, figures
        self.layers = [history.layers[index] for index in history.order]
        finite = series[..., :3].isfinite().flatten(1).all(1)
        self.steps = [step for step, ok in zip(steps, finite.tolist(), strict=True) if ok]
        self.norms = series[finite]
        """By step, layer and side, for the steps in which every gradient was finite."""
        self.recent = series[-RECENT:][finite[-RECENT:]]
        self.zero_initialized = {
            index for index, flag in enumerate(history.zero_initialized.tolist()) if flag
        }
        called = [layer for layer in self.layers if layer.index in history.called]
        outer = {name for layer in called for name in enclosing(layer.name)}
        self.chain = [layer for layer in called if layer.name not in outer]
        """The layers that ran and contain no other that ran, in the order of the forward."""
        self.zeroed: dict[str, float] = {}
        """By module, the largest share of one of its parameters that the user set to zero."""
        shares: dict[str, float] = {}
        for (name, _), mask in history.expected.zeroed.items():
            shares[name] = shares.get(name, 0) + mask.count() / max(1, math.prod(mask.shape))
        for name, share in shares.items():
            self.zeroed.update({m: max(share, self.zeroed.get(m, 0)) for m in enclosing(name)})

    def learns(self, layer: LayerInfo) -> bool:
        """Whether the layer has a parameter that is meant to change."""
        return layer.index in self.history.trainable

    def up_to_next_parameters(self, position: int) -> list[LayerInfo]:
        """Return the chain's layers after `position`, through the next that has parameters."""
        found = []
        for layer in self.chain[position + 1 :]:
            found.append(layer)
            if layer.index in self.history.with_parameters:
                break
        return found

    def is_head(self, layer: LayerInfo) -> bool:
        """Whether the graph shows that the layer's output reaches no other layer's parameters."""
        history = self.history
        return history.readers.get(layer.index, 0) is None and layer.index not in history.recomputed

    def share_stopped_on_purpose(self, layers: Sequence[LayerInfo]) -> float:
        """Return the share of the gradient that the user may have stopped at these layers."""
        if any(layer.index in self.history.expected.rewritten for layer in layers):
            return 1
        reader = self.history.readers.get(layers[0].index)
        beside = {*layers, *([] if reader is None else [self.history.layers[reader]])}
        return sum(self.zeroed.get(layer.name, 0) for layer in beside)

    def largest_norms(self, side: LayerSide) -> list[float]:
        """Return each layer's largest norm over `recent`, which must not be empty."""
        norms: list[float] = self.recent[:, :, side].amax(0).tolist()
        return norms

    @property
    def period(self) -> str:
        """The recent steps, in words."""
        count = min(self.history.watched_steps, RECENT)
        return "the watched step" if count == 1 else f"the last {counted(count, 'watched step')}"


def named(layer: LayerInfo) -> str:
    """Name a layer in a sentence."""
    return f"'{label(layer.name)}' ({layer.type})"


def names(layers: Sequence[LayerInfo]) -> tuple[str, ...]:
    """Return the layers' names."""
    return tuple(layer.name for layer in layers)
