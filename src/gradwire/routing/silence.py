"""Compute some rows as if a region's entries were zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.ops import Layer
from gradwire.routing.derived import Pattern, Weight
from gradwire.routing.follow.rows import Rows
from gradwire.routing.follow.tracks import Shape
from gradwire.routing.gates import Leaf
from gradwire.routing.plan import Plan
from gradwire.routing.shares import Shares

Flags = Callable[[int], Tensor]
"""Gives the rows of some tensor that silence a region."""


def flags_of(
    plan: Plan, rows: Rows, shape: Shape, shares: Shares, op: str, device: torch.device
) -> Flags:
    """Return the silence flags of a tensor with this tag and shape."""

    def flags(region: int) -> Tensor:
        plan.relied += tuple(guess for guess in rows.guesses if guess not in plan.relied)
        found = plan.spread(plan.silent[region], rows, shape, shares, op)
        return found.to(device, non_blocking=True)

    return flags


def chosen(results: Sequence[tuple[Pattern, Tensor]], touched: Pattern, flags: Flags) -> Tensor:
    """Take each row from the result that was computed under that row's pattern."""
    merged = results[0][1]
    for pattern, result in results[1:]:
        wanted = [flags(r) if r in pattern else ~flags(r) for r in touched]
        match = wanted[0]
        for other in wanted[1:]:
            match = match & other
        merged = torch.where(match, result, merged)
    return merged


def by_units(
    layer: Layer, weight: Weight | None, bias: Weight | None, touched: Pattern
) -> tuple[bool, int] | None:
    """Say where zeroing activations silences a layer, if anywhere: `(in the output, axis)`."""
    if not isinstance(weight, Leaf) or not layer.kernel.autocasts:  # linear layers and convolutions
        return None
    shares = weight.shares
    dim = 0 if len(shares.regions) == 1 else shares.dim
    units = None if dim is None else layer.kernel.units(dim)
    if units is None:
        return None
    alike = isinstance(bias, Leaf) and bias.shares.pattern == shares.pattern
    if (units[0] or len(shares.regions) == 1) and (layer.bias is None or alike):
        return True, units[1]
    if bias is None or (
        isinstance(bias, Leaf) and not any(r in touched for r in bias.shares.regions)
    ):
        return (False, units[1]) if not units[0] or len(shares.regions) == 1 else None
    return None


class _Zero(torch.autograd.Function):
    """Zeroes some rows of adjacent units. Much faster on the CPU than a broadcast `where`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, where: tuple[Tensor, int, int, int], fresh: bool) -> Tensor:
        ctx.where = where
        return _zeroed(x.detach() if fresh else x.clone(), *where)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _zeroed(grad.clone(), *ctx.where), None, None


def _zeroed(tensor: Tensor, rows: Tensor, axis: int, start: int, length: int) -> Tensor:
    tensor.narrow(axis, start, length).masked_fill_(rows, 0)
    return tensor


def zero_units(
    x: Tensor, shares: Shares, axis: int, touched: Pattern, flags: Flags, fresh: bool
) -> Tensor:
    """Zero the silenced units of each row. A `fresh` tensor may be overwritten."""
    regions = [r for r in touched if r in shares.regions]
    if len(shares.regions) == 1:
        return x.masked_fill(flags(regions[0]), 0)
    if len(regions) == 1 and not torch.compiler.is_dynamo_compiling():
        units = shares.units[regions[0]]
        if isinstance(units, tuple):
            return _Zero.apply(x, (flags(regions[0]), axis, *units), fresh)  # type: ignore[no-any-return]
    shape = [-1] + [1] * (-1 - axis)
    masks = [flags(r) & shares.mask(r, x.device).reshape(shape) for r in regions]
    mask = masks[0]
    for other in masks[1:]:
        mask = mask | other
    return x.masked_fill(mask, 0)
