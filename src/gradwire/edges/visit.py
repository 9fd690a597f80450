"""What one feature does at the edges of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.aliasing import transforming
from gradwire.edges.labels import Label
from gradwire.edges.nests import Key, find_in_call, index_of, put


class Visit:
    """Each method returns its `tensors`, or a new list with aliases in place of some."""

    label: Label
    """The module, as messages name it."""
    strict = True
    """Whether to refuse a gradient that passes the edges by."""

    def inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], keys: list[Key], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        """Take the tensors in the arguments, as the call starts."""
        return tensors

    def outputs(self, output: Any, keys: list[Key], tensors: list[Tensor]) -> Sequence[Tensor]:
        """Take the tensors in the output, as the call ends."""
        return tensors


def is_differentiable(tensor: Tensor) -> bool:
    """Whether the tensor's dtype can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def needs_gradient(tensor: Tensor) -> bool:
    """Whether a gradient can reach the tensor. Under `vmap`, `requires_grad` does not tell."""
    if tensor.requires_grad or torch.compiler.is_dynamo_compiling():
        return tensor.requires_grad
    return transforming() and is_differentiable(tensor)


def each_once(
    keys: list[Key], tensors: list[Tensor], change: Callable[[Key, Tensor], Tensor]
) -> list[Tensor]:
    """Map each distinct tensor under its first key. Return `tensors` itself if none changed."""
    done: list[Tensor] = []
    changed = False
    for at, tensor in enumerate(tensors):
        first = index_of(tensor, tensors) if at else 0
        new = change(keys[at], tensor) if first == at else done[first]
        changed = changed or new is not tensor
        done.append(new)
    return done if changed else tensors


def put_in_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments with `tensors` in place of their own."""
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
        return (tensors[0],), kwargs
    new = iter(tensors)
    return put(args, new), put(dict(kwargs), new) if kwargs else kwargs


def restore(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    aliases: Sequence[Tensor],
    given: Sequence[Tensor],
) -> None:
    """Put the caller's tensors back into its containers, wherever the module left an alias."""
    _, tensors = find_in_call(args, kwargs)
    places = [index_of(tensor, aliases) for tensor in tensors]
    back = [t if at < 0 else given[at] for t, at in zip(tensors, places, strict=True)]
    put_in_call(args, kwargs, back)
