"""An op that has a kernel: linear layers, convolutions, embeddings and norms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.ops import Call, Layer
from gradwire.ops.conv import Conv
from gradwire.ops.embedding import Embedding
from gradwire.ops.norms import ChannelNorm
from gradwire.routing import silence
from gradwire.routing.derived import View, Weight, origin, silenced, view_of
from gradwire.routing.follow.rows import MIXED, Fault, Rows
from gradwire.routing.layer_site import LayerSite
from gradwire.routing.sites import (
    autocast_dtype,
)

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker


def _layer_rows(tracker: Tracker, call: Call, layer: Layer, out: Tensor) -> Rows | None:
    """Return the tag of a layer's output, whose examples must lie along its rows."""
    rows, kernel = tracker.rows_of(layer.x), layer.kernel
    assert rows is not None
    lead = kernel.row_dims(out.ndim)
    mixes = isinstance(kernel, Embedding) and kernel.scale_grad_by_freq
    mixes = mixes or (isinstance(kernel, ChannelNorm) and kernel.fresh and kernel.kind == "batch")
    if (
        rows.example is not None
        and not rows.tokens
        and not mixes
        and max(rows.example.dims, default=-1) < lead
    ):
        return rows
    found = tracker.follow(call, out, 0)
    if found is None or found.example is None:
        return found
    if max(found.example.dims, default=-1) >= lead:
        return (
            None
            if found.hint()
            else Rows(None, (), found.live, (), Fault(MIXED, call.name, found.live))
        )
    if mixes and found.fault is None:
        return found._replace(fault=Fault(MIXED, tracker.place(call.name), found.live))
    return found


def layer_use(
    tracker: Tracker, call: Call, layer: Layer, weight: Weight | None, bias: Weight | None
) -> tuple[Any] | None:
    """Run the layer, once for each way of silencing it unless zeroing its units will do."""
    kernel, x = layer.kernel, layer.x
    tags = [tag for tag in (weight, bias) if tag is not None]
    first, touched, plan = origin(tags[0]), silenced(tracker, tags), tracker.plan
    low = autocast_dtype(x.device) if kernel.autocasts else None
    if low is not None and x.dtype != torch.float64:
        x = x.to(low)  # save the small copy, as autocast would
    units = silence.by_units(layer, weight, bias, touched) if touched else None
    x_rows = tracker.rows_of(layer.x)
    if units is not None and not units[0]:
        assert x_rows is not None
        # A token's silence is for the convolution's output there, not for what its neighbours read.
        if units[1] != -1 and x_rows.tokens:
            units = None
        else:
            flags = silence.flags_of(plan, x_rows, x.shape, first, call.name, x.device)
            x = silence.zero_units(x, first, units[1], touched, flags, False)
    rows, results = None, []
    for pattern in plan.patterns(touched) if touched and units is None else [()]:
        w = View(layer.weight, (), ()) if weight is None else view_of(layer.weight, weight, pattern)  # type: ignore[arg-type]
        b = View(layer.bias, (), ()) if bias is None else view_of(layer.bias, bias, pattern)  # type: ignore[arg-type]
        if pattern and isinstance(kernel, ChannelNorm) and kernel.fresh:
            kernel = kernel._replace(mean=None, var=None)  # the statistics were updated already
        out = kernel.forward(x, w.value, b.value)
        if rows is None:
            rows = _layer_rows(tracker, call, layer, out)
            if rows is None:
                return None
            rows = tracker.admit(rows, out.shape, first, (*w.shares, *b.shares), call.name)
        if units is not None and units[0]:
            flags = silence.flags_of(plan, rows, out.shape, first, call.name, out.device)
            out = silence.zero_units(out, first, units[1], touched, flags, True)
        if w.targets or b.targets:
            shape = () if w.value is None else tuple(w.value.shape)
            site = LayerSite(call.name, kernel, rows, shape, w.shares, b.shares)
            saved = (x, w.value) if isinstance(kernel, Conv) and w.targets else (x,)
            out = tracker.side(site, saved, (out,), (*w.targets, *b.targets))[0]
        results.append((pattern, out))
    assert rows is not None
    if len(results) > 1:
        flags = silence.flags_of(plan, rows, out.shape, first, call.name, out.device)
        out = silence.chosen(results, touched, flags)
    tracker.tag(out, rows)
    return (out,)
