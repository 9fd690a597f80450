"""Work out what an op does once, and look it up when the same call comes again.

Layers and steps repeat the same few calls. A call's *signature* holds all that the outcome depends
on: the function, the arguments that are not tensors, and each tensor's tag, shape and dtype.
Equal tags are interned to one object, so that a signature can hold a tag's `id`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from gradwire.tracking.tags import ExampleTag

_MOST_ENTRIES = 20_000  # batches of ever new shapes would otherwise fill the tables for ever
_PLAIN_TYPES = frozenset(
    [int, float, bool, str, type(None), type(Ellipsis), torch.Size, torch.dtype]
) | {torch.device, torch.memory_format, torch.layout}
_interned: dict[ExampleTag, ExampleTag] = {}

Signature = tuple[Any, ...]


def interned(tag: ExampleTag) -> ExampleTag:
    """Return the one object that stands for all equal tags. Irregular tags stay as they are."""
    if not tag.is_regular():
        return tag
    if len(_interned) > _MOST_ENTRIES:
        _interned.clear()
    return _interned.setdefault(tag, tag)


def is_interned(tag: ExampleTag) -> bool:
    """Whether later calls will have this very object as their tag."""
    return tag.is_regular() and _interned.get(tag) is tag


class Outcome(NamedTuple):
    """What a call with some signature does.

    Attributes:
        tag: The tag of its result.
        repeat: What to call in place of the op, if it uses a tracked parameter.
        operand_tags: Keeps alive the tags whose `id` is in the signature.
    """

    tag: ExampleTag | None
    repeat: Callable[..., Tensor] | None
    operand_tags: list[Any]


class OutcomeMemo(dict[Signature, Outcome]):
    """Outcomes by signature."""

    def add(self, signature: Signature, outcome: Outcome) -> None:
        """Remember an outcome."""
        if len(self) > _MOST_ENTRIES:
            self.clear()
        self[signature] = outcome


def describe_arguments(values: Iterable[Any], attribute: str, parts: list[Any]) -> bool:
    """Append the arguments' part of a signature to `parts`. Return false if they have none.

    This runs for every op, so it is written for speed.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tag = getattr(value, attribute, None)
            if tag is None and (value.grad_fn is not None or value.is_nested):
                return False  # its graph must be searched; or it has no shape
            parts += (id(tag), value.shape, value.dtype)
        elif kind in _PLAIN_TYPES:
            parts += (kind, value)  # the type too, since 1, 1.0 and True are equal
        elif kind is Parameter:
            tag = getattr(value, attribute, None)
            parts += (id(tag), value.shape, value.dtype, value.requires_grad)
        elif kind is tuple or kind is list or kind is slice:
            items = (value.start, value.stop, value.step) if kind is slice else value
            parts += (kind, len(items))
            if not describe_arguments(items, attribute, parts):
                return False
        else:
            return False
    return True
