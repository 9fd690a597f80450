"""The private ways in which PyTorch rewrites or replaces a module's parameters."""

import sys

from torch import nn

CONVERT = "_apply"
"""The method through which `to`, `half`, `to_empty` and the like reach each module."""

LOAD = "_load_from_state_dict"
"""The method through which `load_state_dict` reaches each module."""

ASSIGN = "__setattr__"
"""`fully_shard` goes round `register_parameter` unless the instance has its own one of these."""


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP2 swaps this module's parameters for gathered copies while it runs."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def reshard(model: nn.Module) -> None:
    """Put the real parameters back where FSDP2 has left gathered copies, as after a forward."""
    home = sys.modules.get("torch.distributed._composable_state")
    if home is None or not home._module_state_mapping:
        return
    managed = {module for module in model.modules() if is_fsdp_managed(module)}
    # The unit that owns a module's parameters may stand above `model`.
    for unit in list(home._module_state_mapping) if managed else ():
        if hasattr(unit, "reshard") and not managed.isdisjoint(unit.modules()):
            unit.reshard()
