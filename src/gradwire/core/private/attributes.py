# SHIM
# ruff: noqa
from gradwire.torch_compat.dynamo_tensors import allow_attributes as allow
from gradwire.torch_compat.dynamo_tensors import set_on_aliases as set_on_aliases

__all__ = ["allow", "set_on_aliases"]
