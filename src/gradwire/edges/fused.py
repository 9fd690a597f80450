"""Keep `nn.TransformerEncoderLayer` calling its children while one of them is captured.

When no gradient is needed, it runs one fused kernel instead.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable

from torch import nn

from gradwire.core.plain import lift, overlay

_SWITCH = "activation_relu_or_gelu"  # only the choice of the fused path reads it
_holds: Counter[int] = Counter()
_lock = threading.Lock()


def unfuse_around(model: nn.Module, modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Switch the fused path off in the layers above `modules`, and return what undoes that."""
    inside = set(modules)
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.TransformerEncoderLayer)
        and any(child in inside for child in layer.modules() if child is not layer)
    ]
    with _lock:
        for layer in layers:
            _holds[id(layer)] += 1
            overlay(layer, _SWITCH, 0)

    def undo() -> None:
        with _lock:
            for layer in layers:
                _holds[id(layer)] -= 1
                if not _holds[id(layer)]:
                    del _holds[id(layer)]
                    lift(layer, _SWITCH)

    return undo
