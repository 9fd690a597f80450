"""Example axes that the user states."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.core.errors import RoutingError
from gradwire.core.open_batches import OPEN
from gradwire.routing.follow.rows import SHARED, Rows
from gradwire.routing.follow.tracks import EXAMPLES, along
from gradwire.routing.plan import Plan

MARKED: Any = WeakIdKeyDictionary()
"""Tensors that were marked outside any batch, with their tags."""


def mark_examples(tensor: Tensor, dim: int | None, *, tokens: int | None = None) -> Tensor:
    """State where a tensor's examples are, when routing cannot follow or know that.

    The statement is trusted. Call it inside the batch, for instance from a forward hook after an
    opaque op, or on an input before the batch.

    Args:
        tensor: An input or an activation. Its entry `i` along `dim` belongs to example `i` alone.
        dim: The example axis, or `None` if the tensor is the same for every example.
        tokens: The axis of the first input's token positions, if the tensor has them.

    Returns:
        `tensor` itself; or, if it was computed from routed parameters and no examples that
        routing knew of, an equal tensor to use in its place.
    """
    if not isinstance(tensor, Tensor):
        raise RoutingError(f"mark_examples takes a tensor, got {type(tensor).__name__}.")
    for axis in (dim, tokens):
        if axis is not None and not -tensor.ndim <= axis < tensor.ndim:
            raise RoutingError(
                f"mark_examples got axis {axis} for a tensor of shape {tuple(tensor.shape)}. "
                "Give one of its axes, or dim=None if it has no examples."
            )
    tag: Any = SHARED
    if dim is not None:
        positions = (
            () if tokens is None else (along(0, tokens % tensor.ndim, tensor.shape[tokens]),)
        )
        tag = Rows(along(EXAMPLES, dim % tensor.ndim, tensor.shape[dim]), positions)
    for scope in OPEN.batches:
        tensor = scope.mark(tensor, tag)
    if not OPEN.batches and not torch.compiler.is_dynamo_compiling():
        MARKED[tensor] = tag
    return tensor


def count(plan: Plan, tag: Any) -> None:
    """Have a marked tensor's lengths checked against the weights."""
    if isinstance(tag, Rows) and tag.example is not None and tag.example.ids is None:
        seq, length = (tag.tokens[0].seq, tag.tokens[0].size) if tag.tokens else (-1, -1)
        plan.measure(tag.example.size, seq, length)


def count_marked(plan: Plan, tensor: Tensor) -> None:
    """Do `count` for an input, if it was marked before the batch."""
    count(plan, MARKED.get(tensor))
