# SHIM
# ruff: noqa
from gradwire.torch_compat.modules import REPLICATE as REPLICATE
from gradwire.torch_compat.modules import wrapped_by as wrapped_by
from gradwire.torch_compat.modules import own_parameters as own_parameters
from gradwire.torch_compat.modules import own_buffers as own_buffers
from gradwire.torch_compat.modules import own_children as own_children
from gradwire.torch_compat.fsdp import is_flattened as is_flattened
from gradwire.torch_compat.fsdp import is_fsdp_unit as is_fsdp_unit

__all__ = [
    "REPLICATE",
    "wrapped_by",
    "own_parameters",
    "own_buffers",
    "own_children",
    "is_flattened",
    "is_fsdp_unit",
]
