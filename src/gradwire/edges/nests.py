"""Tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

Key = tuple[Any, ...]
"""The path to a tensor: positions, keywords, mapping keys and field names."""

_SUBSCRIPTED = (list, dict, UserDict, deque)
_ATOMS = (int, float, str, Size, FunctionType, MethodType)


def _items(value: Any, above: tuple[Any, ...] = ()) -> Iterable[tuple[Any, Any]] | None:
    if value is None or isinstance(value, _ATOMS):
        return None
    if above and not is_dynamo_compiling() and index_of(value, above) >= 0:
        return None  # a container that holds itself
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
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
        return [(0,)], [args[0]]
    keys, tensors = find(args)
    if kwargs:
        _collect(kwargs, (), keys, tensors, ())
    return keys, tensors


def _collect(
    value: Any, key: Key, keys: list[Key], tensors: list[Tensor], above: tuple[Any, ...]
) -> None:
    items = _items(value, above)
    if items is None:
        return
    for name, item in items:
        if isinstance(item, Tensor):
            keys.append((*key, name))
            tensors.append(item)
        else:
            _collect(item, (*key, name), keys, tensors, (*above, value))


def put(value: Any, new: Iterator[Any]) -> Any:
    """Return `value` with the next of `new` in place of each tensor, in the order of `find`.

    Mutable containers are edited, so that all who hold one still share it.
    """
    return next(new) if isinstance(value, Tensor) else _put(value, new, ())[0]


def _put(value: Any, new: Iterator[Any], above: tuple[Any, ...]) -> tuple[Any, bool]:
    """Also return whether the result is a new object: Dynamo cannot compare tuples' identity."""
    items = _items(value, above)
    if items is None:
        return value, False
    is_tuple, results, changed = isinstance(value, tuple), [], False
    for name, item in items:
        if isinstance(item, Tensor):
            result = next(new)
            is_new = result is not item
        else:
            result, is_new = _put(item, new, (*above, value))
        results.append(result)
        if is_new and is_tuple:
            changed = True
        elif is_new:
            _set(value, name, result)
    return _tuple_of(type(value), results) if changed else value, changed


def mirror(value: Any, new: Iterator[Any], blank: bool = False, above: tuple[Any, ...] = ()) -> Any:
    """Do `put` on new containers. With `blank`, whatever is not a tensor becomes `None`."""
    if isinstance(value, Tensor):
        return next(new)
    items = _items(value, above)
    if items is None:
        return None if blank else value
    results = [(name, mirror(item, new, blank, (*above, value))) for name, item in items]
    if isinstance(value, tuple):
        return _tuple_of(type(value), [result for _, result in results])
    if type(value) is dict:
        return dict(results)
    twin = _shallow_copy(value)
    for name, result in results:
        _set(twin, name, result)
    return twin


def outline(value: Any) -> Any:
    """Describe `value` without its tensors, in a way that Dynamo can trace."""
    if isinstance(value, Tensor):
        return Tensor, None
    items = _items(value)
    if items is None:
        return None, value
    return type(value), [(name, outline(item)) for name, item in items]


def from_outline(shape: Any, tensors: Iterator[Tensor]) -> Any:
    """Build what `outline` described, around these tensors."""
    kind, content = shape
    if kind is None or kind is Tensor:
        return content if kind is None else next(tensors)
    items = [(name, from_outline(item, tensors)) for name, item in content]
    if issubclass(kind, (tuple, list, deque)):
        values = [item for _, item in items]
        return _tuple_of(kind, values) if issubclass(kind, tuple) else kind(values)
    value = kind() if issubclass(kind, UserDict) else kind.__new__(kind)
    for name, item in items:
        _set(value, name, item)
    return value


def _set(container: Any, name: Any, item: Any) -> None:
    if isinstance(container, _SUBSCRIPTED):
        container[name] = item
    else:
        object.__setattr__(container, name, item)  # frozen dataclasses too


def _shallow_copy(value: Any) -> Any:
    twin = copy.copy(value)
    if isinstance(twin, UserDict):  # subclasses with their own pickling share it with the copy
        twin.data = dict(twin.data)
    return twin


def _tuple_of(kind: Any, items: list[Any]) -> Any:
    if kind is tuple:
        return tuple(items)
    if hasattr(kind, "_make"):  # a named tuple; `_make` skips `PackedSequence`'s checks
        return kind._make(items)
    if hasattr(kind, "n_sequence_fields"):  # what `torch.max` returns
        return kind(items)
    return tuple.__new__(kind, items)
