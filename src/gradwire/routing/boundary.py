"""Where examples enter and leave the model: an outermost call's inputs and outputs."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradwire.core.calls import Proceed
from gradwire.core.errors import RoutingError
from gradwire.core.private.dispatch import transforms_active
from gradwire.core.shards import is_sharded
from gradwire.ops import Call
from gradwire.routing import escapes
from gradwire.routing.derived import origin
from gradwire.routing.follow.recurrent import present
from gradwire.routing.follow.rows import REDUCED, SHARED, UNKNOWN, Fault, Rows
from gradwire.routing.follow.tracks import EXAMPLES, along, from_grid
from gradwire.routing.marks import count_marked
from gradwire.routing.plan import MARK, REVISED
from gradwire.routing.scope import Callee

if TYPE_CHECKING:
    from gradwire.routing.tracker import Tracker

ALLOW = (
    "One example's rows then carry the gradient of the others' losses. Keep the examples apart, "
    "or accept that with gw.route(..., allow_mixing=True)."
)


def advice(fault: Fault) -> str:
    """Say what to do about a fault."""
    return f"If the examples are still apart after it, {MARK}." if fault.kind == UNKNOWN else ALLOW


def check_batch_norm(tracker: "Tracker", call: Call) -> None:
    """Refuse batch statistics before they change any buffer."""
    training = "batch" in call.name and call.get(5, "training", False)
    training = training and tracker.rows_of(call.input) is not None  # not weight standardisation
    learning = torch.is_grad_enabled() or tracker.recomputable
    if training and learning and tracker.inside and not tracker.setting.allow_mixing:
        raise RoutingError(
            f"{tracker.place('BatchNorm')} is in training mode, so it mixes examples. Call .eval() "
            f"on it, or use GroupNorm or LayerNorm. {ALLOW}"
        )


def check_plain(tracker: "Tracker", operands: list[Tensor]) -> None:
    """Refuse a weight that is used while split across ranks, or under a function transform."""
    transformed = transforms_active()
    for tensor in operands if torch.is_grad_enabled() else ():
        if (transformed or is_sharded(tensor)) and (tag := tracker.weight_of(tensor)) is not None:
            raise RoutingError(
                f"Parameter {origin(tag).name!r} cannot be routed under "
                + (
                    "a torch.func transform such as vmap. Write that step with batched ops."
                    if transformed
                    else "tensor parallelism. Use fully_shard or DDP."
                )
            )


def _leaves(value: Any, path: str, found: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    if isinstance(value, (Tensor, PackedSequence)):
        found.append((path, value))
    elif isinstance(value, (tuple, list)):
        for n, item in enumerate(value):
            _leaves(item, f"{path}[{n}]", found)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            _leaves(item, f"{path}[{key!r}]", found)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            _leaves(getattr(value, field.name), f"{path}.{field.name}", found)
    return found


def axes_of(tensor: Tensor, batch_dim: int, seq: int | None) -> tuple[Rows, int, int]:
    """Return an input's tag, its number of examples, and its number of tokens or -1."""
    if not -tensor.ndim <= batch_dim < tensor.ndim:
        raise RoutingError(
            f"An input of shape {tuple(tensor.shape)} has no axis {batch_dim} for the examples. "
            "Set batch_dim in gw.route, or say that this input holds none with "
            "gw.mark_examples(tensor, None)."
        )
    dim = batch_dim % tensor.ndim
    example = along(EXAMPLES, dim, tensor.shape[dim])
    if seq is None or tensor.ndim < 2:
        return Rows(example), tensor.shape[dim], -1
    time = 1 if dim == 0 else 0
    return (
        Rows(example, (along(seq, time, tensor.shape[time]),)),
        tensor.shape[dim],
        tensor.shape[time],
    )


def _packed_axes(packed: PackedSequence, seq: int | None) -> tuple[Rows, int, int]:
    time, column = present(packed.batch_sizes).nonzero().unbind(1)
    if packed.sorted_indices is not None:
        column = packed.sorted_indices[column]
    shape = [-1] + [1] * (packed.data.ndim - 1)
    tokens = None if seq is None else from_grid(seq, time.view(shape))
    rows = Rows(from_grid(EXAMPLES, column.view(shape)), () if tokens is None else (tokens,))
    return rows, int(packed.batch_sizes[0]), len(packed.batch_sizes)


def _axes(value: Any, batch_dim: int, seq: int | None) -> tuple[Rows, int, int]:
    return (
        _packed_axes(value, seq)
        if isinstance(value, PackedSequence)
        else axes_of(value, batch_dim, seq)
    )


def _plausible(tensor: Tensor, batch_dim: int, size: int, first: Tensor) -> bool:
    """Whether to assume, until it meets the first input, that a further input holds examples."""
    if not -tensor.ndim <= batch_dim < tensor.ndim or tensor.shape[batch_dim] != size or size == 1:
        return False
    if tensor.ndim == 1:  # labels, or positions?
        return sum(1 for n in first.shape if n == size) == 1
    square = tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]
    return not square or not (tensor.is_floating_point() or tensor.dtype == torch.bool)


def _seed(tracker: "Tracker", inputs: list[tuple[str, Any]]) -> list[tuple[Tensor, Any]]:
    """Tag the inputs, and return each tensor with the tag that it had."""
    plan, batch_dim = tracker.plan, tracker.setting.batch_dim
    before: list[tuple[Tensor, Any]] = []
    first: Tensor | None = None
    size = -1
    for path, value in inputs:
        tensor = value.data if isinstance(value, PackedSequence) else value
        old = tracker.tag_of(tensor)
        if tracker.weight_of(tensor) is not None or getattr(tensor, tracker.key, None) is SHARED:
            continue
        rows = None
        if first is None and tensor.ndim == 0 and len(inputs) > 1:  # such as an ODE's time
            continue
        if old is not None and not torch.compiler.is_dynamo_compiling():
            count_marked(plan, tensor)
        if first is None:
            first, seq = tensor, 0 if tracker.tokens else None
            lost = (
                old is not None
                and old.example is None
                and old.fault.kind == UNKNOWN
                and not old.live
            )
            if old is None or old.hint() or lost:
                rows, size, length = _axes(value, batch_dim, seq)
                plan.measure(size, 0, length)
            elif old.example is not None and not old.live and seq is not None and tensor.ndim > 1:
                own, count, length = _axes(value, batch_dim, seq)
                if old.example.same(own.example) and all(t.seq != 0 for t in old.tokens):
                    rows = old._replace(tokens=(*old.tokens, *own.tokens))
                    plan.measure(count, 0, length)
            size = size if size >= 0 else plan.size() or -1
            if not torch.compiler.is_dynamo_compiling():
                tracker.first_inputs.append(weakref.ref(tensor))
                plan.check_sizes()
        elif old is None and (value is not tensor or _plausible(tensor, batch_dim, size, first)):
            plan.further -= 1
            own, count, length = _axes(value, batch_dim, plan.further if tracker.tokens else None)
            alike = any(s == 0 and t == length for _, s, t in plan.sizes)
            if count == size:
                rows = Rows(own.example, own.tokens if alike else (), False, (path,))
        if rows is not None:
            before.append((tensor, getattr(tensor, tracker.key, None)))
            tracker.tag(tensor, rows)
    return before


def _check_output(tracker: "Tracker", tensor: Tensor) -> None:
    """Refuse a forward that mixed or lost its examples after the last routed parameter."""
    rows = tracker.rows_of(tensor)
    if rows is None or rows.fault is None or not rows.live:
        return
    # A reduction that cannot pass for one row an example is a loss, which is not inspected.
    is_loss = rows.fault.kind == REDUCED and (
        tensor.numel() == 1 or tracker.plan.size() not in tensor.shape
    )
    if rows.fault.crossed or (rows.example is None and not is_loss):
        raise RoutingError(
            f"The routed parameters{tracker.setting.sample()} cannot be taught example by "
            f"example: after them, {rows.fault}. {advice(rows.fault)}"
        )


def _with_examples(tracker: "Tracker", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give examples to a first input that the caller made from routed parameters and data."""
    first: Any = next(iter(args or kwargs.values()), None)
    if tracker.weight_of(first) is None or first not in tracker.fixtures.mingled:
        return args, kwargs
    rows = axes_of(first, tracker.setting.batch_dim, 0 if tracker.tokens else None)[0]
    marked = tracker.mark(first, rows)
    swapped = {key: marked if value is first else value for key, value in kwargs.items()}
    return tuple(marked if value is first else value for value in args), swapped


def outermost(
    tracker: "Tracker",
    callee: Callee,
    proceed: Proceed,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a call that comes straight from the user's code."""
    learning = torch.is_grad_enabled() or tracker.recomputable
    before: list[tuple[Tensor, Any]] = []
    if not learning and not tracker.plan.silent:
        with tracker.pause():
            return proceed(args, kwargs)
    if learning and tracker.plan.revised and not tracker.rerun:
        raise RoutingError(f"Region {tracker.plan.revised!r} {REVISED}")
    if learning and not tracker.rerun:
        tracker.plan.calls += 1
    if not torch.compiler.is_dynamo_compiling():
        args, kwargs = _with_examples(tracker, args, kwargs)
    was, tracker.paused = tracker.paused, True
    try:
        named = {callee.first: None, **kwargs} if kwargs else {}  # whatever the keywords' order
        inputs = _leaves(named, "kwargs", _leaves(args, "args", []))
        if not callee.whole and not torch.compiler.is_dynamo_compiling():
            inputs = [
                (p, v) for p, v in inputs if not (isinstance(v, Tensor) and v in tracker.fixtures)
            ]
        before = _seed(tracker, inputs)
        tracker.paused = was
        output = proceed(args, kwargs)
        tracker.paused = True
        for _, value in _leaves(output, "", []):
            tensor = value.data if isinstance(value, PackedSequence) else value
            tracker.remember(tensor)
            if tracker.plan.silent:
                escapes.note(tracker, tensor)
            if learning and not tracker.setting.allow_mixing:
                _check_output(tracker, tensor)
        return output
    finally:
        tracker.paused = was
        # The same tensor may be another call's input, in another role.
        for tensor, old in before:
            tracker.untag(tensor, old)
