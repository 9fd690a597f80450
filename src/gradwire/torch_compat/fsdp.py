"""Private state of `fully_shard` (FSDP2) and of the older `FullyShardedDataParallel`."""

import sys

from torch import Tensor, nn

SETATTR = "__setattr__"
"""`fully_shard` bypasses `register_parameter` unless the instance has its own one of these.

See `unsafe_setattr_param` in `torch/distributed/fsdp/_fully_shard/_fsdp_param.py`.
"""


def is_flattened(parameter: Tensor) -> bool:
    """Whether the older `FullyShardedDataParallel` keeps this parameter in a flat one."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def has_flat_parameters(module: nn.Module) -> bool:
    """Whether the older class wraps this module (`torch/distributed/fsdp/_dynamo_utils.py`)."""
    return "_fsdp_use_orig_params" in vars(module)


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this module, so that its calls gather parameters."""
    return hasattr(type(module), "_get_fsdp_state")


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether this module is in a unit, which swaps its parameters for gathered copies."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back where FSDP2 has left gathered copies, as after a forward."""
    home = sys.modules.get("torch.distributed._composable_state")
    if home is None or not home._module_state_mapping:
        return
    managed = {module for module in model.modules() if is_fsdp_managed(module)}
    # The unit that owns a module's parameters may be an ancestor of `model`.
    for unit in list(home._module_state_mapping) if managed else ():
        if hasattr(unit, "reshard") and not managed.isdisjoint(unit.modules()):
            unit.reshard()
