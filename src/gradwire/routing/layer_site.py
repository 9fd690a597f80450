"""The routed weight gradients of an op that has a kernel, without running its forward again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.ops import Kernel
from gradwire.ops.conv import Conv
from gradwire.ops.kernel import Gradients, Needs
from gradwire.ops.linear import Linear
from gradwire.routing.follow.rows import Rows
from gradwire.routing.follow.tracks import EXAMPLES, along, on_host, together
from gradwire.routing.picks import Pick, picks, scaled, selected, weighed
from gradwire.routing.plan import Plan
from gradwire.routing.shares import Shares

_MOST_BLOCKS = 4  # with more regions of units, one weighted product beats one for each


class LayerSite(NamedTuple):
    """One use of a layer. A weight computed from parameters has one target for each region."""

    op: str
    kernel: Kernel
    rows: Rows
    shape: tuple[int, ...]
    weights: tuple[Shares, ...]
    biases: tuple[Shares, ...]

    def gradients(self, plan: Plan, saved: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        work = _Work(self, plan, *self.kernel.prepare(saved[0], grads[0]))
        if isinstance(self.kernel, Conv) and saved[1:]:
            work.kernel = self.kernel._replace(like=saved[1])
        if len(self.weights) == len(self.biases) == 1:
            weight, bias = self.weights[0], self.biases[0]
            if weight.pattern == bias.pattern and (
                len(weight.regions) == 1 or work.by_output(weight)
            ):
                return list(work.routed(weight, (True, True)))
        return [
            *(work.routed(shares, (True, False))[0] for shares in self.weights),
            *(work.routed(shares, (False, True))[1] for shares in self.biases),
        ]


class _Work:
    """One backward through a site, with the input and gradient flattened to rows."""

    def __init__(self, site: LayerSite, plan: Plan, x: Tensor, grad: Tensor) -> None:
        self.site, self.plan, self.kernel = site, plan, site.kernel
        self.out_shape = grad.shape
        self.lead = lead = site.kernel.row_dims(grad.ndim)
        self.count = math.prod(grad.shape[:lead])
        self.x = x if lead == 1 else x.reshape(self.count, *x.shape[lead:])
        self.grad = grad if lead == 1 else grad.reshape(self.count, *grad.shape[lead:])

    def by_output(self, shares: Shares) -> bool:
        units = None if shares.dim is None else self.kernel.units(shares.dim)
        return units is not None and units[0]

    def weights(self, region: int, shares: Shares) -> Tensor:
        return self.plan.weights(region, self.site.rows, self.out_shape, shares, self.site.op)

    def selection(self, region: int, shares: Shares) -> list[Pick] | Tensor:
        """Return a region's rows, or its weights where rows cannot be picked on the host."""
        rows, lead = self.site.rows, self.lead
        tracks = (rows.example, *rows.tokens)
        regular = all(
            t is not None and t.ids is None and max(t.dims, default=0) < lead for t in tracks
        )
        key = (region, tracks, self.out_shape[:lead], self.grad.device) if regular else None
        found: list[Pick] | None = self.plan.cache.get(key)
        if found is None:
            weights = self.weights(region, shares)
            if not on_host(weights) or weights.shape[lead:].numel() != 1:
                return weights
            found = picks(weights, self.out_shape[:lead], self.grad.device)
            if regular:
                self.plan.cache[key] = found
        return found

    def region(
        self, region: int, shares: Shares, x: Tensor, grad: Tensor, shape: Any, needs: Needs
    ) -> Gradients:
        """Return the gradients that one region's rows give."""
        kernel, selection = self.kernel, self.selection(region, shares)
        if isinstance(selection, Tensor):
            full = selection.expand(*self.out_shape[: self.lead], *selection.shape[self.lead :])
            weights = full.reshape(self.count, *selection.shape[self.lead :])
            used = (weights != 0).reshape(self.count, -1).any(1)
            if x.is_floating_point():
                x = selected(x, used.view(-1, *[1] * (x.ndim - 1)))
            return kernel.gradients(x, weighed(grad, weights), shape, needs)
        if not selection:  # zeros, not None: every rank of a distributed run must send a gradient
            nothing = torch.zeros_like(x[:1]), torch.zeros_like(grad[:1])
            return kernel.gradients(*nothing, shape, needs)
        total: Any = None
        for pick in selection:
            found = self.picked(pick.take(x), pick.take(grad), pick.factor, shape, needs)
            total = (
                found if total is None else [_sum(a, b) for a, b in zip(total, found, strict=True)]
            )
        return total[0], total[1]

    def picked(
        self, x: Tensor, grad: Tensor, factor: Tensor | None, shape: Any, needs: Needs
    ) -> Gradients:
        if factor is None:
            return self.kernel.gradients(x, grad, shape, needs)
        if type(self.kernel) is Linear and grad.element_size() >= 4 and x.shape[1] < grad.shape[1]:
            weight = None  # the narrower side takes the weights
            if needs[0]:
                weight = self.kernel.gradients(
                    scaled(x, factor[:, None]), grad, shape, (True, False)
                )[0]
            return weight, factor.to(grad.dtype) @ grad if needs[1] else None
        grad = scaled(grad, factor.view(-1, *[1] * (grad.ndim - 1)))
        return self.kernel.gradients(x, grad, shape, needs)

    def routed(self, shares: Shares, needs: Needs) -> Gradients:
        """Return the gradients of a parameter, or of a weight and bias that are divided alike."""
        shape = self.site.shape
        if len(shares.regions) == 1:
            return self.region(shares.regions[0], shares, self.x, self.grad, shape, needs)
        if shares.dim is not None:
            units = self.kernel.units(shares.dim) if needs[0] else None
            if type(self.kernel) is Linear and len(shares.regions) > _MOST_BLOCKS:
                return self.by_table(shares, units is None or units[0], needs)
            if units is not None and not getattr(self.kernel, "sparse", False):
                return self.by_blocks(shares, *units, needs)
        total: list[Any] = [None, None]
        for region in shares.regions:
            mask = shares.mask(region, self.grad.device)
            for i, part in enumerate(self.region(region, shares, self.x, self.grad, shape, needs)):
                if part is not None and part.is_sparse:
                    part = part.coalesce()
                    keep = mask.expand(part.shape)[part.indices()[0]]
                    part.values().masked_fill_(~keep, 0)
                    total[i] = _sum(total[i], part)
                elif part is not None:
                    total[i] = part if total[i] is None else torch.where(mask, part, total[i])
        return total[0], total[1]

    def by_blocks(self, shares: Shares, on_output: bool, axis: int, needs: Needs) -> Gradients:
        """Compute each region's units from that region's rows alone."""
        dim, shape = shares.dim or 0, list(self.site.shape)
        weight = self.grad.new_empty(shape)
        bias = self.grad.new_empty(shape[dim]) if needs[1] else None
        for region, units in shares.units.items():
            side = self.grad if on_output else self.x
            if isinstance(units, Tensor):
                units = shares.on(units, side.device)
                side = side.index_select(axis, units)
            else:
                side = side.narrow(axis, *units)
            x, grad = (self.x, side) if on_output else (side, self.grad)
            shape[dim] = side.shape[axis]
            blocks = self.region(region, shares, x, grad, tuple(shape), needs)
            for whole, to, block in zip((weight, bias), (dim, 0), blocks, strict=True):
                if whole is not None and block is not None:
                    if isinstance(units, Tensor):
                        whole.index_copy_(to, units, block)
                    else:
                        whole.narrow(to, *units).copy_(block)
        return weight, bias

    def by_table(self, shares: Shares, on_output: bool, needs: Needs) -> Gradients:
        """Weigh each row for each unit, then take one product."""
        assert shares.labels is not None
        rows, shape, track = self.site.rows, tuple(self.out_shape), self.site.rows.example
        regular = track is not None and track.ids is None and not rows.tokens
        if track and regular and track.dims == (0,) and shape[0] == track.size * track.inner:
            # With the examples on an axis of their own, the table needs one line for each.
            rows, shape = (
                Rows(along(EXAMPLES, 0, track.size)),
                (track.size, self.count // track.size, shape[-1]),
            )
        columns = [self.plan.weights(r, rows, shape, shares, self.site.op) for r in shares.regions]
        anchor = next((c for c in columns if not c.is_cpu), columns[0])
        columns = list(torch.broadcast_tensors(*(together(c, anchor)[0] for c in columns)))
        table = torch.stack(columns, -1).reshape(*columns[0].shape[:-1], len(columns))
        x, grad = self.x.view(*shape[:-1], self.x.shape[1]), self.grad.view(shape)
        side, other = (grad, x) if on_output else (x, grad)
        weights = table.index_select(-1, shares.on(shares.labels, table.device))
        side = weighed(side, weights)
        if needs[0] and not (on_host(other) and other.sum().isfinite()):
            # A zero does not cancel NaN in the other factor, so move such rows' NaN to this one.
            broken = ~other.isfinite().all(-1, keepdim=True)
            side = side.masked_fill(broken & (weights != 0).to(grad.device), math.nan)
            other = other.masked_fill(broken, 0)
        x, grad = (other, side) if on_output else (side, other)
        return self.kernel.gradients(x, grad, self.site.shape, needs)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None or second is None else first.add_(second)
