"""Rows without an example: gaps that ops leave, and the padding that the user has declared."""

import torch
from torch import Tensor

from gradwire.tracking.deferred_checks import DeferredChecks
from gradwire.tracking.owner_map import (
    EXAMPLES,
    NOBODY,
    PADDING,
    OwnerMap,
    Shape,
    along,
    common_owner_along,
    from_grid,
    is_complete,
    is_readable,
    on_one_device,
    to_grid,
)
from gradwire.tracking.tags import ExampleTag


def with_gaps_filled(
    owner_map: OwnerMap, shape: Shape, gathered_from: dict[int, OwnerMap], examples: int | None
) -> OwnerMap:
    """Give owners to the entries that were computed from no example, where their places tell.

    Such an entry is a constant, which any one example may have. If another example comes to read
    it, that is refused as mixing.
    """
    ids = owner_map.ids
    if ids is None or is_complete(owner_map) or (is_readable(ids) and NOBODY not in ids):
        return owner_map
    grid = to_grid(owner_map, shape)
    if len(owner_map.dims) <= 1 and len(shape):
        dim = owner_map.dims[0] if owner_map.dims else 0
        # Rows go back to where they were gathered from, as messages to a graph's nodes do, or each
        # example has one, as with bags. A node without edges and an empty bag leave gaps.
        known = [gathered_from[shape[dim]]] if shape[dim] in gathered_from else []
        known += [along(EXAMPLES, dim, shape[dim])] if shape[dim] == examples else []
        for other in known:
            grid, full = on_one_device(grid, to_grid(other.on_dims((dim,)), shape))
            grid = torch.where(((grid == full) | (grid == NOBODY)).all(), full, grid)
    for d in owner_map.dims:
        common = common_owner_along(grid, [d])  # the one example in each row or column
        grid = torch.where((grid == NOBODY) & (common.min() >= NOBODY), common, grid)
    return from_grid(owner_map.sequence, grid) or owner_map


def may_have_padding(owner_map: OwnerMap) -> bool:
    """Whether a map has padding, or may have some where that cannot be read."""
    ids = owner_map.ids
    if ids is None or is_complete(owner_map):
        return False
    return not is_readable(ids) or PADDING in ids


def refuse_padding_gradient(tag: ExampleTag, grad: Tensor, checks: DeferredChecks) -> None:
    """Refuse a gradient in a use's padding, which has gone into some example's rows.

    If a mask has kept it out, there is none. Otherwise it is part of that example's, and leaving
    it out would be wrong.
    """
    if tag.examples is None or not may_have_padding(tag.examples):
        return
    is_padding = (to_grid(tag.examples, grad.shape) == PADDING).to(grad.device, non_blocking=True)
    checks.require(
        ~((grad.abs() > 0) & is_padding).any(),  # NaN may be the padding's own, times zero
        f"{checks.padding_read_by} combines padding (owner -1) with an example's rows, and the "
        "padding gets a gradient. Mask it there and in the loss, or give it an owner.",
    )
