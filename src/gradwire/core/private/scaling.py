# SHIM
# ruff: noqa
from gradwire.torch_compat.amp import scale_of as scale_of
from gradwire.torch_compat.amp import start_scaler as start_scaler

__all__ = ["scale_of", "start_scaler"]
