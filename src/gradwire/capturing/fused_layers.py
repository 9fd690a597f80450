"""Keep `nn.TransformerEncoderLayer` calling its children while one of them is captured.

When no gradient is needed, it runs one fused kernel and calls none of them.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from gradwire.core.instance_attributes import set_attribute
from gradwire.torch_compat.patching import Undo


def disable_fused_paths(model: nn.Module, modules: Iterable[nn.Module]) -> Iterator[Undo]:
    """Turn the fused path off in each layer that contains one of `modules`, and yield its undo."""
    captured = set(modules)
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer) and any(
            child in captured for child in layer.modules() if child is not layer
        ):
            # In torch/nn/modules/transformer.py, only the fused path reads this attribute.
            yield set_attribute(layer, "activation_relu_or_gelu", 0)
