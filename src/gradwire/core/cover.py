# SHIM
# ruff: noqa
from gradwire.core.entry_mask import EntryMask as Cover

__all__ = ["Cover"]
