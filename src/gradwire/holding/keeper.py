# SHIM
from gradwire.holding.registry import find

__all__ = ["find"]
