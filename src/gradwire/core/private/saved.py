# SHIM
# ruff: noqa
from gradwire.torch_compat.checkpoint import checkpoint_hooks as checkpoint_hooks
from gradwire.torch_compat.checkpoint import SavedTensorHooks as Hooks

__all__ = ["checkpoint_hooks", "Hooks"]
