"""Tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Key = tuple[Any, ...]
"""The path to a tensor: positions, keywords, mapping keys and field names."""

_SUBSCRIPTED = (list, dict, UserDict, deque)
_ATOMS = (int, float, str)


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if value is None or isinstance(value, _ATOMS):
        return None
    if isinstance(value, (tuple, list, deque)):
        return list(enumerate(value))
    if isinstance(value, (dict, UserDict)):  # before dataclasses: a `ModelOutput` is both
        return list(value.items())
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def is_opaque(value: Any) -> bool:
    """Whether `value` is an object that may hold tensors where they are not looked for."""
    return hasattr(value, "__dict__") and not isinstance(value, Tensor) and _items(value) is None


def index_of(value: Any, values: Sequence[Any]) -> int:
    """Return the first position of this very object, or -1."""
    for position, other in enumerate(values):
        if other is value:
            return position
    return -1


def find(value: Any) -> tuple[list[Key], list[Tensor]]:
    """List the keys and the tensors in `value`, in order, repeats included."""
    if isinstance(value, Tensor):
        return [()], [value]
    keys: list[Key] = []
    tensors: list[Tensor] = []
    _collect(value, (), keys, tensors, ())
    return keys, tensors


def find_in_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Key], list[Tensor]]:
    """List the keys and the tensors in a call's arguments."""
    keys, tensors = find(args)
    if kwargs:
        _collect(kwargs, (), keys, tensors, ())
    return keys, tensors


def _collect(
    value: Any, key: Key, keys: list[Key], tensors: list[Tensor], above: tuple[Any, ...]
) -> None:
    items = _items(value)
    if items is None or index_of(value, above) >= 0:
        return
    for name, item in items:
        if isinstance(item, Tensor):
            keys.append((*key, name))
            tensors.append(item)
        else:
            _collect(item, (*key, name), keys, tensors, (*above, value))


def put(value: Any, new: Iterator[Any], copying: bool = False, above: tuple[Any, ...] = ()) -> Any:
    """Return `value` with the next of `new` in place of each tensor, in the order of `find`.

    Mutable containers are edited, so that all who hold one still share it, unless `copying`.
    """
    if isinstance(value, Tensor):
        return next(new)
    items = _items(value)
    if items is None or index_of(value, above) >= 0:
        return value
    done = [(name, item, put(item, new, copying, (*above, value))) for name, item in items]
    changes = [(name, after) for name, before, after in done if after is not before]
    if isinstance(value, tuple):
        return _tuple_like(value, [after for _, _, after in done]) if changes else value
    if copying:
        value = _shallow_copy(value)
    for name, after in changes:
        if isinstance(value, _SUBSCRIPTED):
            value[name] = after
        else:
            object.__setattr__(value, name, after)  # frozen dataclasses too
    return value


def _shallow_copy(value: Any) -> Any:
    twin = copy.copy(value)
    if isinstance(twin, UserDict):  # subclasses with their own pickling share it with the copy
        twin.data = dict(twin.data)
    return twin


def _tuple_like(old: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    kind: Any = type(old)
    if kind is tuple:
        return tuple(items)
    new: tuple[Any, ...]
    if hasattr(kind, "_make"):  # a named tuple; `_make` skips `PackedSequence`'s checks
        new = kind._make(items)
    elif hasattr(kind, "n_sequence_fields"):  # what `torch.max` and its like return
        new = kind(items)
    else:
        new = tuple.__new__(kind, items)
        if hasattr(old, "__dict__"):
            vars(new).update(vars(old))
    return new
