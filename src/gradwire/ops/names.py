"""One name for all the spellings of an op."""

from types import FunctionType
from typing import Any

from gradwire.core.private.compiler import constant
from gradwire.core.private.dispatch import registered_name

# `torch.nn.functional` and `torch` order the arguments of these differently.
_TWO_SIGNATURES = {"batch_norm", "instance_norm", "embedding", "embedding_bag", "unfold"}
_OPERATORS = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"}
_OPERATORS |= {"lshift", "rshift"}
_ALIASES = {"numpy_T": "T", "__setitem__": "setitem_", "__rmatmul__": "rmatmul"}


@constant
def name_of(func: Any) -> str:
    """Name a function that a torch function mode was given. In-place ops end in `_`."""
    name = getattr(func, "__name__", type(func).__name__)
    if (registered := registered_name(func)) is not None:
        name = registered.removeprefix("aten::")
    elif name in ("__get__", "__set__"):
        attribute = func.__self__
        field = getattr(attribute, "__name__", None) or attribute.fget.__name__
        name = field if name == "__get__" else f"set.{field}"
    elif isinstance(func, FunctionType):
        home = func.__module__ or ""
        if home.partition(".")[0] != "torch":
            return f"{home}.{name}"
        if home == "torch.nn.functional" and name in _TWO_SIGNATURES:
            return f"F.{name}"
    if name in _ALIASES:
        return _ALIASES[name]
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
        if name[0] in "ir" and name[1:] in _OPERATORS:
            return name[1:] + ("_" if name[0] == "i" else "")
    return str(name)
