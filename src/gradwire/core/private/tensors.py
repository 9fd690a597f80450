# SHIM
# ruff: noqa
from gradwire.torch_compat.tensors import is_func_wrapped as is_transformed
from gradwire.torch_compat.tensors import reconnect_hooks as reconnect_hooks
from gradwire.torch_compat.tensors import is_view as is_view

__all__ = ["is_transformed", "reconnect_hooks", "is_view"]
