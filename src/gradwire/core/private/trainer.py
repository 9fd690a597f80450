# SHIM
# ruff: noqa
from gradwire.torch_compat.hf_trainer import model_columns as model_columns

__all__ = ["model_columns"]
