"""A use in an op that broadcasts a parameter over the examples, as `x * weight` does.

The parameter is expanded along the example axes first. Autograd then gives each example's copy its
own gradient, and the strategy reduces those.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwire.core.containers import index_of, map_op_tensors, op_tensors
from gradwire.kernels import Call
from gradwire.parameter_uses.derived.tags import (
    TrackedTag,
    silenced_in,
    source_of,
    variant_of,
)
from gradwire.parameter_uses.recompute import run_recomputed
from gradwire.parameter_uses.recorder import UseRecorder, UseResult
from gradwire.parameter_uses.reduction import BroadcastUse
from gradwire.parameter_uses.replay import out_of_place
from gradwire.tracking.op_rules.spec import Link, OpSpec
from gradwire.tracking.propagate import propagate
from gradwire.tracking.tags import ExampleTag


def run_broadcast(
    recorder: UseRecorder, op: OpSpec, call: Call, in_place: bool
) -> UseResult | None:
    """Give each example its own copy of each tracked operand, and then run the op as it is.

    Return `None` if the examples were a guess that does not fit this op.
    """
    tracker = recorder.tracker
    assert op.broadcasts is not None
    links = op.broadcasts(call, None, tracker.tag_of)
    if not all(isinstance(move, tuple) for _, move in links):
        return run_recomputed(recorder, op, call, in_place)
    shape = _result_shape(links)
    tag = propagate(links, shape, op.name, tracker)
    if tag is None:
        return None
    floating = [t for t, _ in links if t.ndim and t.is_floating_point()]
    copies: list[tuple[Tensor, Tensor]] = []
    repeat = None
    for tensor, move in links:
        if (tracked := recorder.tracked_tag(tensor)) is None:
            continue
        assert isinstance(move, tuple)
        expandable = [*range(len(shape) - tensor.ndim), *move]
        if tag.examples is not None and any(d not in expandable for d in tag.examples.dims):
            return run_recomputed(recorder, op, call, in_place)
        tokens = tuple(t for t in tag.tokens if all(d in expandable for d in t.dims))
        like = floating[0] if floating else tensor
        copy, own, repeat = _expand(
            recorder, op, call, tensor, tracked, tag._replace(tokens=tokens), shape, like
        )
        copies.append((tensor, copy))
        tag = own._replace(tokens=tag.tokens)
    args, kwargs = map_op_tensors(
        (call.args, call.kwargs), lambda t: next((copy for old, copy in copies if old is t), t)
    )
    if in_place and tracker.has_other_tag(call.input):
        call.input.copy_(out_of_place(call.func, True, args, kwargs))
        out = call.input
    else:
        out = call.func(*args, **kwargs)
        out = call.input if in_place else out
    for result in op_tensors((out,), {}):
        tracker.tag_result(result, tag, in_place)
    return UseResult(out, repeat if len(copies) == 1 and not in_place else None)


def _result_shape(links: list[Link]) -> list[int]:
    """Return the result's lengths along the axes that the links keep, and 1 along the others."""
    shape = [1] * max(t.ndim for t, _ in links)
    for tensor, move in links:
        assert isinstance(move, tuple)
        for length, to in zip(tensor.shape, move, strict=True):
            if to >= 0 and length != 1 and (shape[to] == 1 or length > shape[to]):
                shape[to] = length
    return shape


def _expand(
    recorder: UseRecorder,
    op: OpSpec,
    call: Call,
    tensor: Tensor,
    tracked: TrackedTag,
    tag: ExampleTag,
    shape: list[int],
    like: Tensor,
) -> tuple[Tensor, ExampleTag, Callable[..., Tensor] | None]:
    """Return an operand with a copy for each example, its tag, and `UseResult.repeat`."""
    silence = recorder.silence
    silenced = silenced_in(silence, [tracked])
    variants = [(p, variant_of(silence, tensor, tracked, p)) for p in silence.patterns(silenced)]
    tag = recorder.accept(op.name, tag, shape, variants[0][1].partitions)
    owned = [d for owners in (tag.examples, *tag.tokens) if owners is not None for d in owners.dims]
    padded = [1] * (len(shape) - tensor.ndim) + list(tensor.shape)
    expanded = [shape[d] if d in owned or shape[d] == 0 else n for d, n in enumerate(padded)]
    results = []
    for pattern, (value, partitions, targets) in variants:
        if tensor.ndim == 0 and value.is_floating_point():
            # A scalar does not promote the result's dtype, but an expanded tensor would.
            value = value.to(like.device, like.dtype)
        copy = value.expand(expanded)
        use = BroadcastUse(op.name, tag, tuple(tensor.shape), partitions)
        results.append(
            (pattern, recorder.attach(use, (), (copy,), targets)[0] if targets else copy)
        )
    if silenced:
        reader = silence.describe(source_of(tracked), op.name)
        return silence.choose(results, silenced, tag, reader), tag, None
    position = index_of(tensor, call.args)
    can_repeat = position >= 0 and tensor.ndim > 0
    repeat = functools.partial(_repeat, use, position, expanded, targets) if can_repeat else None
    return results[0][1], tag, repeat


def _repeat(
    use: BroadcastUse,
    position: int,
    expanded: list[int],
    targets: tuple[Tensor, ...],
    recorder: UseRecorder,
    func: Callable[..., Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    """Do what `run_broadcast` did, with all its decisions made."""
    copy = args[position].detach().expand(expanded)
    if targets:
        recorder.note_use(use.op, use.tag, expanded, use.partitions)
        copy = recorder.attach(use, (), (copy,), targets)[0]
    return func(*args[:position], copy, *args[position + 1 :], **kwargs)
