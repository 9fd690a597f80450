"""A watcher's history, arranged for the questions that the findings ask."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradwire.selection.where import enclosing
from gradwire.watching.figures import RECENT, LayerReport, counted, label
from gradwire.watching.history import History
from gradwire.watching.layers import LayerInfo
from gradwire.watching.observations import LayerSide

IF_MEANT = "If that is meant, set requires_grad_(False) or use gw.freeze."
MASKED_LABELS = "A likely cause is a batch whose labels are all masked, as with -100."


class Evidence:
    """The norms of a history, on the CPU. A norm is negative where there was no gradient."""

    def __init__(
        self,
        history: History,
        figures: dict[str, LayerReport],
        steps: list[int],
        series: Tensor,
        update_ratios: Tensor,
    ) -> None:
        self.history, self.figures = history, figures
        self.update_ratios = update_ratios
        """By recent update and layer."""
        loss = history.recent[-1].loss
        self.loss = None if loss is None else float(loss)
        """The last watched step's, if it was seen."""
        self.layers = [history.layers[index] for index in history.order]
        finite = series[..., :3].isfinite().flatten(1).all(1)
        self.steps = [step for step, ok in zip(steps, finite.tolist(), strict=True) if ok]
        self.norms = series[finite]
        """By step, layer and side, for the steps in which every gradient was finite."""
        self.recent = series[-RECENT:][finite[-RECENT:]]
        self.all_recent_finite = bool(finite[-RECENT:].all())
        self._by_name = {layer.name: layer for layer in self.layers}
        self.zero_initialized = {
            index for index, flag in enumerate(history.zero_initialized.tolist()) if flag
        }
        called = [layer for layer in self.layers if layer.index in history.called]
        outer = {name for layer in called for name in enclosing(layer.name)}
        self.chain = [layer for layer in called if layer.name not in outer]
        """The layers that ran and contain no other that ran, in the order of the forward."""
        self.innermost_first = sorted(self.layers, key=lambda layer: layer.name in outer)
        """All layers in the order of the forward, but those that contain others come last."""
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

    def layers_of(self, parameters: Iterable[str]) -> list[LayerInfo]:
        """Return the innermost watched layer of each parameter, in `innermost_first` order."""
        known = self._by_name
        found = {next((n for n in enclosing(name) if n in known), None) for name in parameters}
        if len(found) == 1:
            return [known[name] for name in found if name is not None]
        return [layer for layer in self.innermost_first if layer.name in found]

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
