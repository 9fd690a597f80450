"""Run an op in which weights meet examples: the place where a region's weights apply.

The op gets the weights detached, so autograd computes the whole input gradient and nothing else.
Each function returns `None` if the examples prove to be an unfounded guess.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.ops import Call, Layer, parse
from gradwire.ops.conv import Conv
from gradwire.ops.embedding import Embedding
from gradwire.ops.norms import ChannelNorm
from gradwire.routing import silence
from gradwire.routing.derived import View, Weight, origin, silenced, view_of
from gradwire.routing.follow import RULES
from gradwire.routing.follow.links import Link, join
from gradwire.routing.follow.pointwise import BROADCASTING, broadcasting
from gradwire.routing.follow.products import attention
from gradwire.routing.follow.recurrent import FUSED
from gradwire.routing.follow.rows import MIXED, Fault, Rows, replaced, tensors_in
from gradwire.routing.layer_site import LayerSite
from gradwire.routing.sites import Conditions, Hole, RerunSite, SpreadSite, autocast_dtype, functional

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker

_ATTENTION = "scaled_dot_product_attention"
_SCALAR_OPERAND = ("masked_fill", "fill", "fake_quantize_per_tensor_affine")
# What these send to one operand does not depend on the others' values.
_PLACING = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "setitem", "index_put")


def meet(tracker: "Tracker", func: Any, call: Call, in_place: bool) -> tuple[Any] | None:
    """Return `(the op's result,)`, tagged."""
    layer = parse(call.name, call.args, call.kwargs)
    if layer is not None and tracker.rows_of(layer.x) is not None:
        weight, bias = tracker.weight_of(layer.weight), tracker.weight_of(layer.bias)
        plain = tracker.rows_of(layer.weight) is None and tracker.rows_of(layer.bias) is None
        if plain and (weight is not None or bias is not None):
            return _layer(tracker, call, layer, weight, bias)
    name = call.name.removesuffix("_")
    if "out" not in call.kwargs and name not in _SCALAR_OPERAND:
        if name in BROADCASTING or name == "copy":
            return _spread(tracker, func, call, in_place, broadcasting(call, None, tracker.rows_of))
        if name == _ATTENTION:
            return _spread(tracker, func, call, False, attention(call, None, tracker.rows_of))
    return _rerun(tracker, func, call, in_place)


def _layer_rows(tracker: "Tracker", call: Call, layer: Layer, out: Tensor) -> Rows | None:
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
            if found.hint
            else Rows(None, (), found.live, (), Fault(MIXED, call.name, found.live))
        )
    if mixes and found.fault is None:
        return found._replace(fault=Fault(MIXED, tracker.place(call.name), found.live))
    return found


def _layer(
    tracker: "Tracker", call: Call, layer: Layer, weight: Weight | None, bias: Weight | None
) -> tuple[Any] | None:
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


def _spread(
    tracker: "Tracker", func: Any, call: Call, in_place: bool, links: list[Link]
) -> tuple[Any] | None:
    """Give each example its own copy of each weight, then run the op as it is."""
    shape = [1] * max(t.ndim for t, _ in links)
    for tensor, move in links:
        for length, to in zip(tensor.shape, move, strict=True):  # type: ignore[arg-type]
            if to >= 0 and length != 1 and (shape[to] == 1 or length > shape[to]):
                shape[to] = length
    rows = join(links, shape, call.name, tracker)
    if rows is None:
        return None
    like = [t for t, _ in links if t.ndim and t.is_floating_point()]
    copies: list[tuple[Tensor, Tensor]] = []
    for tensor, move in links:
        tag = tracker.weight_of(tensor)
        if tag is None:
            continue
        assert isinstance(move, tuple)
        open_dims = [*range(len(shape) - tensor.ndim), *move]
        if rows.example is not None and any(d not in open_dims for d in rows.example.dims):
            return _rerun(tracker, func, call, in_place)
        tokens = tuple(t for t in rows.tokens if all(d in open_dims for d in t.dims))
        own = Rows(rows.example, tokens, rows.live, rows.guesses, rows.fault)
        copy, own = _expanded(tracker, call, tensor, tag, own, shape, like[0] if like else tensor)
        copies.append((tensor, copy))
        rows = Rows(own.example, rows.tokens, own.live, own.guesses, own.fault)
    args, kwargs = replaced(
        (call.args, call.kwargs), lambda t: next((c for w, c in copies if w is t), t)
    )
    if in_place and tracker.weight_of(call.input) is not None:
        out = call.input.copy_(functional(func, True, args, kwargs))
    else:
        out = func(*args, **kwargs)
    out = call.input if in_place else out
    tracker.retag(out, rows, in_place)
    return (out,)


def _expanded(
    tracker: "Tracker",
    call: Call,
    tensor: Tensor,
    tag: Weight,
    rows: Rows,
    shape: list[int],
    like: Tensor,
) -> tuple[Tensor, Rows]:
    first, touched = origin(tag), silenced(tracker, [tag])
    views = [(p, view_of(tensor, tag, p)) for p in tracker.plan.patterns(touched)]
    rows = tracker.admit(rows, shape, first, views[0][1].shares, call.name)
    dims = [d for track in (rows.example, *rows.tokens) if track is not None for d in track.dims]
    padded = [1] * (len(shape) - tensor.ndim) + list(tensor.shape)
    wide = [shape[d] if d in dims else n for d, n in enumerate(padded)]
    results = []
    for pattern, view in views:
        copy = view.value
        if tensor.ndim == 0 and copy.is_floating_point():  # a scalar does not promote the result
            copy = copy.to(like.device, like.dtype)
        copy = copy.expand(wide)
        if view.targets:
            site = SpreadSite(call.name, rows, tuple(tensor.shape), view.shares)
            copy = tracker.side(site, (), (copy,), view.targets)[0]
        results.append((pattern, copy))
    flags = silence.flags_of(tracker.plan, rows, wide, first, call.name, copy.device)
    return silence.chosen(results, touched, flags), rows


def _rerun(tracker: "Tracker", func: Any, call: Call, in_place: bool) -> tuple[Any] | None:
    """Run an op that will run again in the backward, once for each region."""
    name, plan = call.name.removesuffix("_"), tracker.plan
    operands = tensors_in(call.args, call.kwargs)
    tags = [tracker.weight_of(t) for t in operands]
    weights = [tag for tag in tags if tag is not None]
    first, touched = origin(weights[0]), silenced(tracker, weights)
    if name not in RULES or "out" in call.kwargs:
        if not torch.is_grad_enabled() and not touched:
            return (tracker.run(func, call, operands, in_place),)
        raise RoutingError(
            f"Parameter {first.name!r} is used by {tracker.place(call.name)}, which gradwire cannot "
            "route. Write that step with ordinary ops, or leave the parameter out of the regions; "
            "gw.mark_examples helps only with activations."
        )
    random = bool(call.get(4, "dropout_p")) if name == _ATTENTION else False
    if name in FUSED:
        random = bool(
            call.args[6] and call.args[7]
            if isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point()
            else call.args[5] and call.args[6]
        )
    conditions = Conditions.now(operands[0].device, random)
    found: list[Rows | None] = []
    results: list[Any] = []
    for pattern in plan.patterns(touched):
        views = [
            View(t, (), ()) if g is None else view_of(t, g, pattern)
            for t, g in zip(operands, tags, strict=True)
        ]
        values = [view.value for view in views]
        args, kwargs = replaced((call.args, call.kwargs), lambda _, values=values: values.pop(0))  # type: ignore[misc]
        if (
            conditions.seeds and conditions.device.type == "cuda"
        ):  # cuDNN's dropout cannot be replayed
            with torch.backends.cudnn.flags(enabled=False):
                conditions.rewind()
                out = functional(func, in_place, args, kwargs)
        else:
            conditions.rewind()
            out = functional(func, in_place, args, kwargs)
        outs = tensors_in((out,), {})
        if not pattern:
            found = [tracker.follow(call, outs[0], n, t) for n, t in enumerate(outs)]
            if all(rows is None for rows in found):
                return None
        outs = _teach(tracker, func, call, in_place, conditions, first, views, outs, found)
        results.append((pattern, outs))
    merged = []
    for n, rows in enumerate(found):
        tensor = results[0][1][n]
        if rows is not None:
            if touched:
                own = rows._replace(tokens=()) if name in FUSED else rows
                flags = silence.flags_of(plan, own, tensor.shape, first, call.name, tensor.device)
                tensor = silence.chosen([(p, outs[n]) for p, outs in results], touched, flags)
            if in_place:
                call.input.copy_(tensor)
                tensor = call.input
            tracker.retag(tensor, rows, in_place)
        merged.append(tensor)
    if in_place:
        return (None if name == "setitem" else call.input,)
    return (replaced(out, lambda _: merged.pop(0)),)


def _teach(
    tracker: "Tracker",
    func: Any,
    call: Call,
    in_place: bool,
    conditions: Conditions,
    first: Any,
    views: Sequence[View],
    outs: list[Tensor],
    found: list[Rows | None],
) -> list[Tensor]:
    """Put the side node beside one run of the op. Updates `found` to the admitted tags."""
    name = call.name.removesuffix("_")
    claims = [shares for view in views for shares in view.shares]
    outputs = []
    for n, rows in enumerate(found):
        if rows is not None and (outs[n].is_floating_point() or outs[n].is_complex()):
            own = tracker.admit(
                rows._replace(tokens=()) if name in FUSED else rows,
                outs[n].shape,
                first,
                claims,
                call.name,
            )
            found[n] = own._replace(tokens=rows.tokens)
            outputs.append((n, own))
    if not claims or not outputs:
        return outs
    operands = tensors_in(call.args, call.kwargs)
    carriers = [t for t in operands if tracker.rows_of(t) is not None]
    saved: list[Tensor] = []
    holes, inputs, targets = [], [], []
    for tensor, view in zip(operands, views, strict=True):
        if name in _PLACING and not view.targets and tensor.is_floating_point():
            holes.append(Hole(-1, tuple(tensor.shape), tensor.dtype))
            continue
        rows = tracker.rows_of(tensor)
        if (
            rows is not None
            and rows.example is not None
            and tracker.fits(call, tensor, outs[0], outputs[0][1])
        ):
            # With another sequence in the op, an excluded position may still be read by the rest.
            by_token = len(carriers) == 1 and len(outputs[0][1].tokens) == len(rows.tokens)
            inputs.append((len(saved), rows if by_token else rows._replace(tokens=())))
        targets += [(len(saved), shares) for shares in view.shares]
        holes.append(Hole(len(saved)))
        saved.append(view.value.clone() if in_place and tensor is call.input else view.value)
    args, kwargs = replaced((call.args, call.kwargs), lambda _: holes.pop(0))
    site = RerunSite(
        call.name,
        func,
        in_place,
        args,
        kwargs,
        conditions,
        tuple(inputs),
        tuple(outputs),
        tuple(targets),
    )
    taught = tracker.side(
        site, saved, [outs[n] for n, _ in outputs], [t for view in views for t in view.targets]
    )
    outs = list(outs)
    for (n, _), tensor in zip(outputs, taught, strict=True):
        outs[n] = tensor
    return outs
