"""The figures that findings are drawn from."""

import math
from collections.abc import Sequence

from torch import Tensor

from gradwire.watching.figures import LayerReport, counted, label
from gradwire.watching.layers import Layer, enclosing
from gradwire.watching.ledger import RECENT, Ledger
from gradwire.watching.sightings import Side


class Evidence:
    """A ledger on the host. A norm is negative where there was no gradient."""

    def __init__(
        self, ledger: Ledger, figures: dict[str, LayerReport], steps: list[int], series: Tensor
    ) -> None:
        self.ledger, self.figures = ledger, figures
        self.layers = [ledger.layers[index] for index in ledger.order]
        finite = series[..., :3].isfinite().flatten(1).all(1)
        self.steps = [step for step, ok in zip(steps, finite.tolist(), strict=True) if ok]
        self.norms = series[finite]
        """By step, layer and side, for the steps in which every gradient was finite."""
        self.recent = series[-RECENT:][finite[-RECENT:]]
        self.waking = {index for index, flag in enumerate(ledger.waking.tolist()) if flag}
        called = [layer for layer in self.layers if layer.index in ledger.called]
        outer = {name for layer in called for name in enclosing(layer.name)}
        self.chain = [layer for layer in called if layer.name not in outer]
        """The innermost layers that ran, in order: what the gradient passes one after another."""
        self.zeroed: dict[str, float] = {}
        """By module, the largest share of one of its parameters that the user set to zero."""
        shares: dict[str, float] = {}
        for (name, _), cover in ledger.intent.zeroed.items():
            shares[name] = shares.get(name, 0) + cover.count() / max(1, math.prod(cover.shape))
        for name, share in shares.items():
            self.zeroed.update({m: max(share, self.zeroed.get(m, 0)) for m in enclosing(name)})
        self.weighted = ledger.owners

    def learns(self, layer: Layer) -> bool:
        """Whether the layer has a parameter that is meant to change."""
        return layer.index in self.ledger.trainable

    def onward(self, position: int) -> list[Layer]:
        """Return the chain's layers after `position`, up to the next that has parameters."""
        found = []
        for layer in self.chain[position + 1 :]:
            found.append(layer)
            if layer.index in self.weighted:
                break
        return found

    def is_head(self, layer: Layer) -> bool:
        """Whether the graph shows that the layer's output reaches no other layer's parameters."""
        ledger = self.ledger
        return ledger.readers.get(layer.index, 0) is None and layer.index not in ledger.recomputed

    def deliberate(self, layers: Sequence[Layer]) -> float:
        """Return the share of the gradient that the user may have stopped at these layers."""
        if any(layer.index in self.ledger.intent.ruled for layer in layers):
            return 1
        reader = self.ledger.readers.get(layers[0].index)
        beside = {*layers, *([] if reader is None else [self.ledger.layers[reader]])}
        return sum(self.zeroed.get(layer.name, 0) for layer in beside)

    def largest(self, side: Side) -> list[float]:
        """Return each layer's largest norm in the recent steps, of which there must be one."""
        norms: list[float] = self.recent[:, :, side].amax(0).tolist()
        return norms

    def span(self) -> str:
        """Name the recent steps."""
        count = min(self.ledger.watched, RECENT)
        return "the watched step" if count == 1 else f"the last {counted(count, 'watched step')}"


def named(layer: Layer) -> str:
    """Name a layer in a sentence."""
    return f"'{label(layer.name)}' ({layer.type})"


def names(layers: Sequence[Layer]) -> tuple[str, ...]:
    """Return the layers' names."""
    return tuple(layer.name for layer in layers)
