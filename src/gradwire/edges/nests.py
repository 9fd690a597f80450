# SHIM: use gradwire.core.containers
from gradwire.core.containers import KeyPath as Key
from gradwire.core.containers import find_tensors as find

__all__ = ["Key", "find"]
