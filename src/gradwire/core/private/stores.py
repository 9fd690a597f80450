# SHIM
# ruff: noqa
from gradwire.torch_compat.modules import PARAMETERS as PARAMETERS
from gradwire.torch_compat.modules import BUFFERS as BUFFERS
from gradwire.torch_compat.modules import own_attributes as own_attributes
from gradwire.torch_compat.modules import current_rnn_weights as recached
from gradwire.torch_compat.modules import call_with_swapped_tensors as swapped
from gradwire.torch_compat.modules import awaits_forward_hooks as awaits_forward_hooks
from torch import nn
from gradwire.core.calls import has_foreign_forward


def forward_is_the_class_s(module: nn.Module) -> bool:
    return not has_foreign_forward(module)


__all__ = [
    "PARAMETERS",
    "BUFFERS",
    "own_attributes",
    "recached",
    "swapped",
    "awaits_forward_hooks",
    "forward_is_the_class_s",
]
