"""Example axes that the user states."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.core.errors import RoutingError
from gradwire.tracking.mode import open_modes
from gradwire.tracking.owner_map import EXAMPLES, along
from gradwire.tracking.tags import SHARED, ExampleTag

MARKED_AHEAD = WeakIdKeyDictionary()
"""The tags of the tensors that were marked outside any batch. Each batch starts with them."""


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
    tag: ExampleTag | str = SHARED
    if dim is not None:
        positions = (
            () if tokens is None else (along(0, tokens % tensor.ndim, tensor.shape[tokens]),)
        )
        tag = ExampleTag(along(EXAMPLES, dim % tensor.ndim, tensor.shape[dim]), positions)
    for mode in open_modes():
        tensor = mode.mark(tensor, tag)
    if not open_modes() and not torch.compiler.is_dynamo_compiling():
        MARKED_AHEAD[tensor] = tag
    return tensor
