"""Combine the tags of an op's operands into the tag of its result, along the links of its rule."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from gradwire.tracking.op_rules.spec import CONTRACTED, Conditional, Link, Move, blended
from gradwire.tracking.owner_map import (
    EXAMPLES,
    NOBODY,
    SEVERAL,
    OwnerMap,
    Shape,
    along,
    common_owner_along,
    from_grid,
    is_on_device,
    is_readable,
    merge,
    to_grid,
)
from gradwire.tracking.tags import MIXED, REDUCED, UNKNOWN, ExampleTag, Fault

_TWO_OWNERS = "two owners"
"""The kind of fault of `x + x.flip(0)`. Even without a gradient, nothing says whose an entry is."""


class PropagationContext(Protocol):
    """What `propagate` needs of the batch that is being followed."""

    has_side_effects: bool

    def has_other_tag(self, value: Any) -> bool:
        """Whether an argument is a tracked parameter, or is derived from one."""

    def tag_of(self, value: Any) -> ExampleTag | None:
        """Return an argument's tag."""

    def locate(self, op: str) -> str:
        """Describe the running op for a message."""

    def in_mixing_module(self) -> bool:
        """Whether the running op is inside a module in which the user accepts mixing."""

    def confirm(self, key: str | int) -> None:
        """Confirm that a further input's examples, or its tokens, line up with the first's."""

    def check_owners(self, owner_map: OwnerMap, op: str) -> None:
        """Check later that no entry has several owners, if the ids cannot be read now."""

    def refuses_mixing(self) -> bool:
        """Whether the two checks here would refuse mixing at the running op."""

    def check_apart(self, condition: Tensor, op: str) -> None:
        """Refuse the batch later unless a condition, which cannot be read now, holds."""

    def note_combined(self, owner_map: OwnerMap, op: str) -> None:
        """Note that an operand's padding, if it has any, may have reached an example's rows."""


def propagate(
    links: list[Link], shape: Shape, op: str, context: PropagationContext
) -> ExampleTag | None:
    """Return the tag of a result of this shape, or `None` if it holds no examples.

    Mixing is no fault if no gradient passes through it, as in `x / x.detach().max()`: to the
    backward, what was mixed is a constant.
    """
    looked_up = [(t, move, context.tag_of(t)) for t, move in links]
    tagged = [(t, move, tag) for t, move, tag in looked_up if tag is not None]
    certain = [entry for entry in tagged if not entry[2].is_tentative()]
    examples: OwnerMap | None = None
    fault: Fault | None = None
    lost: list[tuple[Fault, bool, bool]] = []  # with `matters` and `reaches_parameter`
    tokens: list[OwnerMap] = []
    mixed_sequences: list[int] = []
    guesses: tuple[str, ...] = ()
    guessed: OwnerMap | None = None
    known: OwnerMap | None = None
    reaches = False
    for tensor, move, tag in certain or tagged:
        reaches = reaches or tag.reaches_parameter
        moved, kind, own_fault = None, "", tag.fault
        if tag.examples is not None and isinstance(move, Conditional):
            moved, kind = _moved_if(tag, move, op, context)
        elif tag.examples is not None:
            moved, kind = _moved(tag.examples, move, tensor.shape, shape, tag.reaches_parameter)
        matters = False
        if kind or own_fault is not None:
            # A parameter's gradient is made without the excluded examples, so its op must not mix.
            matters = bool(kind) and any(context.has_other_tag(t) for t, _ in links)
            matters = matters or not certain or _carries_gradient(tensor, tag, context)
        if kind:
            # A reduction to a scalar is the loss of every step: skip the cost of locating it.
            where = op if kind == REDUCED and not len(shape) else context.locate(op)
            new_fault = Fault(kind, where, tag.reaches_parameter and kind != REDUCED)
            is_earlier = own_fault is not None and own_fault.reaches_parameter
            own_fault = own_fault if is_earlier else _worse(new_fault, own_fault)
        if moved is None or tag.examples is None:
            assert own_fault is not None
            lost.append((own_fault, matters, tag.reaches_parameter))
            continue
        # A running count over the examples, such as the offsets of bags, is not one example's.
        is_count = len(links) == 1 and not (tensor.is_floating_point() or tensor.is_complex())
        if own_fault is not None and own_fault.kind == MIXED and not (matters or is_count):
            own_fault = None
        fault = _worse(fault, own_fault)
        merged = moved if examples is None else merge(examples, moved, shape)
        if merged is None:
            fault = _worse(fault, Fault(_TWO_OWNERS, context.locate(op), reaches))
        else:
            is_new = merged.ids is not None and merged.ids is not tag.examples.ids
            if is_new and (reaches or any(context.has_other_tag(t) for t, _ in links)):
                context.check_owners(merged, op)
            # A device cannot say that its ids are regular again, but that check implies it.
            is_checked = reaches and is_on_device(merged) and context.refuses_mixing()
            regular = [m for m in (examples, moved) if is_checked and m and m.ids is None]
            examples = regular[0] if regular else merged
        guessed, known = (moved, known) if tag.guesses else (guessed, moved)
        guesses += tuple(path for path in tag.guesses if path not in guesses)
        for positions in tag.tokens if move is not None else ():
            if (moved := _moved(positions, move, tensor.shape, shape)[0]) is not None:
                _add_positions(tokens, mixed_sequences, moved, shape)
    for own_fault, matters, own_reaches in lost:
        if examples is None:
            fault = _worse(fault, own_fault)
        elif matters:
            # A sum over the examples that meets them again, as in `x - x.mean(0)`, mixes them.
            kind = UNKNOWN if own_fault.kind == UNKNOWN else MIXED
            fault = _worse(fault, Fault(kind, own_fault.op, own_reaches))
    if fault is not None and examples is not None and _is_excused(certain, context):
        fault = None
        for _, _, tag in certain:  # what was mixed before that module stays a fault
            fault = _worse(fault, tag.fault) if tag.examples is not None else fault
    for _, move, tag in certain:
        own = tag.examples if tag.reaches_parameter and examples is not None else None
        if own is not None and _may_combine_rows(own, move, examples, len(links)):
            context.note_combined(own, op)
    if certain and examples is None and 0 in tuple(shape):  # as `lstsq`'s residuals may be
        examples, fault = along(EXAMPLES, 0, 0), None
    if not certain and (fault is not None or examples is None):
        return None
    if known is not None and guessed is not None and examples is not None:
        is_apart = fault is None or not fault.reaches_parameter
        for path in guesses if is_apart and _meet(known, guessed, examples, shape) else ():
            context.confirm(path)
        guesses = ()
    kept = tuple(t for t in tokens if t.sequence not in mixed_sequences)
    if len(kept) > 1:
        kept = _without_aligned(kept, context)
    return ExampleTag(examples, kept, reaches, guesses, fault)


def _is_excused(
    operands: list[tuple[Tensor, Move, ExampleTag]], context: PropagationContext
) -> bool:
    """Whether the user accepts this op's mixing. Integers keep the fault, to become constants."""
    return context.in_mixing_module() and any(t.is_floating_point() for t, _, _ in operands)


def _carries_gradient(tensor: Tensor, tag: ExampleTag, context: PropagationContext) -> bool:
    """Whether a tracked parameter's gradient may pass through an operand."""
    # A tag made with gradients off is cautious, since that may have been inside a custom Function.
    if tag.reaches_parameter and torch.is_grad_enabled() and not tensor.requires_grad:
        context.has_side_effects = True  # `requires_grad` is not in a call's signature
        return False
    return tag.reaches_parameter


def _may_combine_rows(own: OwnerMap, move: Move, result: Any, operands: int) -> bool:
    """Whether an operand's padding, if it has any, may have gone into a row that has an owner."""
    if own.ids is None or own.ids is result.ids or isinstance(move, Conditional):
        return False
    return operands > 1 or isinstance(move, tuple)  # alone, a function only rearranges


def _meet(known: OwnerMap, guessed: OwnerMap, merged: OwnerMap, shape: Shape) -> bool:
    """Whether two operands meet example by example, and are not just put one below the other."""
    if known.ids is None or guessed.ids is None or known.equals(guessed):
        return True  # one of them covers the whole result
    if merged.ids is None:  # each example's entries form one block
        return math.prod([shape[d] for d in merged.dims]) == merged.inner * merged.size
    if len(merged.dims) != 1:
        return True
    if not (is_readable(known.ids) and is_readable(guessed.ids)):
        return False
    return bool(((to_grid(known, shape) >= 0) & (to_grid(guessed, shape) >= 0)).any())


def _moved_if(
    tag: ExampleTag, move: Conditional, op: str, context: PropagationContext
) -> tuple[OwnerMap | None, str]:
    """Do `_moved` for the examples of a conditional move."""
    assert tag.examples is not None
    context.has_side_effects = True  # values are in no call's signature
    moved, is_apart = move.examples(tag.examples)
    if moved is None or (is_readable(is_apart) and not is_apart):
        return moved, MIXED
    if tag.reaches_parameter and not is_readable(is_apart):
        context.check_apart(is_apart, op)
    return moved, ""


def _moved(
    owner_map: OwnerMap, move: Move, old: Shape, new: Shape, has_gradient: bool = False
) -> tuple[OwnerMap | None, str]:
    """Return an operand's owners in the result, and the kind of fault on the way, if any."""
    if owner_map.is_trivial():
        return owner_map, ""
    if move is None:
        return None, UNKNOWN if len(new) else REDUCED
    if isinstance(move, Conditional):
        move = move.tokens
    if not isinstance(move, tuple):
        moved = move(owner_map)
        return moved, "" if moved is not None else MIXED
    kind, dims = "", []
    for d in owner_map.dims:
        to = move[d]
        if to < CONTRACTED:
            kind, to = MIXED, blended(to)
        dims.append(CONTRACTED if to >= len(new) or (to >= 0 and new[to] != old[d]) else to)
    gone = [d for d, to in zip(owner_map.dims, dims, strict=True) if to < 0]
    if not gone:
        return owner_map.on_dims(tuple(dims)), kind
    if (rest := _after_sum(owner_map, old, gone, has_gradient and bool(len(new)))) is not None:
        return _moved(rest, move, old, new)
    return None, MIXED if CONTRACTED in dims and len(new) else REDUCED


def _after_sum(
    owner_map: OwnerMap, shape: Shape, gone: list[int], matters: bool
) -> OwnerMap | None:
    """Return the owners of a sum over the axes `gone`, if each of its entries has just one.

    The sum `matters` unless it is a loss or has no gradient.
    """
    if owner_map.ids is None:
        return None
    is_total = is_on_device(owner_map) and len(gone) == len(owner_map.dims)
    if is_total and not matters:  # several owners are likely, and to assume that is safe
        return None
    grid = common_owner_along(to_grid(owner_map, shape), gone)
    if is_total and not torch.compiler.is_dynamo_compiling():
        grid = grid.cpu()  # it may be one example's pooling, or a part of the loss
    elif is_on_device(owner_map) and not matters and owner_map.sequence == EXAMPLES:
        grid = grid.masked_fill(grid == SEVERAL, NOBODY)  # to the backward, it is a constant
    return from_grid(owner_map.sequence, grid)


def _add_positions(tokens: list[OwnerMap], mixed: list[int], new: OwnerMap, shape: Shape) -> None:
    """Add one operand's token positions to `tokens`, or its sequence to `mixed` if they clash."""
    for i, other in enumerate(tokens):
        if other.sequence != new.sequence:
            continue
        if bool(other.dims) != bool(new.dims):  # one position, broadcast over all of them
            tokens[i] = other if other.dims else new
            return
        if not new.dims or any(d in other.dims for d in new.dims):
            merged = merge(other, new, shape)
            if merged is None:
                mixed.append(new.sequence)
            else:
                tokens[i] = merged
            return
    tokens.append(new)


def _without_aligned(
    tokens: tuple[OwnerMap, ...], context: PropagationContext
) -> tuple[OwnerMap, ...]:
    """Confirm and drop the further inputs' positions that coincide with the first input's."""
    for first in [t for t in tokens if t.sequence == 0]:
        for other in tokens:
            if other.sequence < EXAMPLES and other.equals(first):
                context.confirm(other.sequence)
        tokens = tuple(t for t in tokens if t.sequence >= 0 or not t.equals(first))
    return tokens


def _worse(first: Fault | None, second: Fault | None) -> Fault | None:
    """Return the earlier fault, unless only the later one affects a parameter's gradient."""
    if first is None or second is None:
        return first or second
    if second.reaches_parameter and not first.reaches_parameter:
        first, second = second, first
    hides_owners = first.kind == MIXED and second.kind == _TWO_OWNERS
    return Fault(_TWO_OWNERS, first.op, first.reaches_parameter) if hides_owners else first
