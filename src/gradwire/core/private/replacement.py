# SHIM
# ruff: noqa
from gradwire.torch_compat.modules import CONVERT as CONVERT
from gradwire.torch_compat.modules import LOAD as LOAD
from gradwire.torch_compat.fsdp import SETATTR as ASSIGN
from gradwire.torch_compat.fsdp import is_fsdp_managed as is_fsdp_managed
from gradwire.torch_compat.fsdp import reshard as reshard

__all__ = ["CONVERT", "LOAD", "ASSIGN", "is_fsdp_managed", "reshard"]
