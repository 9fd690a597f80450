# SHIM
# ruff: noqa
from gradwire.torch_compat.optimizers import stepping_optimizers as stepping
from gradwire.torch_compat.optimizers import has_step_hooks as has_step_hooks
from gradwire.torch_compat.dynamo import uncompiled as uncompiled

__all__ = ["stepping", "has_step_hooks", "uncompiled"]
