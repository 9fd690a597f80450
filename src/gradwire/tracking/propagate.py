"""Combine the tags of an op's operands into the tag of its result, along the links of its rule."""

from typing import Any, Protocol

from gradwire.tracking.op_rules.spec import CONTRACTED, Link, Move, blended
from gradwire.tracking.owner_map import (
    EXAMPLES,
    OwnerMap,
    Shape,
    common_owner_along,
    from_grid,
    merge,
    to_grid,
)
from gradwire.tracking.tags import MIXED, REDUCED, UNKNOWN, ExampleTag, Fault


class PropagationContext(Protocol):
    """What `propagate` needs of the batch that is being followed."""

    def tag_of(self, value: Any) -> ExampleTag | None:
        """Return an argument's tag."""

    def locate(self, op: str) -> str:
        """Describe the running op for a message."""

    def confirm(self, key: str | int) -> None:
        """Confirm that a further input's examples, or its tokens, line up with the first's."""

    def check_owners(self, owner_map: OwnerMap, op: str) -> None:
        """Check later that no entry has several owners, if the ids cannot be read now."""


def propagate(
    links: list[Link], shape: Shape, op: str, context: PropagationContext
) -> ExampleTag | None:
    """Return the tag of a result of this shape, or `None` if it holds no examples."""
    looked_up = [(t, move, context.tag_of(t)) for t, move in links]
    tagged = [(t, move, tag) for t, move, tag in looked_up if tag is not None]
    certain = [entry for entry in tagged if not entry[2].is_tentative()]
    examples: OwnerMap | None = None
    fault: Fault | None = None
    lost: list[tuple[Fault, bool]] = []  # with `reaches_parameter`, for operands without examples
    tokens: list[OwnerMap] = []
    mixed_sequences: list[int] = []
    guesses: tuple[str, ...] = ()
    reaches = has_unguessed = False
    for tensor, move, tag in certain or tagged:
        reaches = reaches or tag.reaches_parameter
        moved, own_fault = None, tag.fault
        if tag.examples is not None:
            moved, kind = _moved(tag.examples, move, tensor.shape, shape)
            if kind and not (own_fault is not None and own_fault.reaches_parameter):
                # A reduction to a scalar is the loss of every step: skip the cost of locating it.
                where = op if kind == REDUCED and not len(shape) else context.locate(op)
                own_fault = Fault(kind, where, tag.reaches_parameter and kind != REDUCED)
        if moved is None or tag.examples is None:
            assert own_fault is not None
            lost.append((own_fault, tag.reaches_parameter))
            continue
        fault = _worse(fault, own_fault)
        merged = moved if examples is None else merge(examples, moved, shape)
        if merged is None:
            fault = _worse(fault, Fault(MIXED, context.locate(op), reaches))
        else:
            if merged.ids is not None and merged.ids is not tag.examples.ids:
                context.check_owners(merged, op)
            examples = merged
        has_unguessed = has_unguessed or not tag.guesses
        guesses += tuple(path for path in tag.guesses if path not in guesses)
        for positions in tag.tokens if move is not None else ():
            if (moved := _moved(positions, move, tensor.shape, shape)[0]) is not None:
                _add_positions(tokens, mixed_sequences, moved, shape)
    for own_fault, own_reaches in lost:
        if examples is None:
            fault = _worse(fault, own_fault)
        elif own_fault.kind != UNKNOWN or own_reaches:  # otherwise it is as good as a constant
            # A sum over the examples that meets them again, as in `x - x.mean(0)`, mixes them.
            kind = MIXED if own_fault.kind == REDUCED else own_fault.kind
            fault = _worse(fault, Fault(kind, own_fault.op, own_reaches))
    if not certain and (fault is not None or examples is None):
        return None
    if has_unguessed and guesses:
        for path in guesses if fault is None or not fault.reaches_parameter else ():
            context.confirm(path)
        guesses = ()
    kept = tuple(t for t in tokens if t.sequence not in mixed_sequences)
    if len(kept) > 1:
        kept = _without_aligned(kept, context)
    return ExampleTag(examples, kept, reaches, guesses, fault)


def _moved(owner_map: OwnerMap, move: Move, old: Shape, new: Shape) -> tuple[OwnerMap | None, str]:
    """Return an operand's owners in the result, and the kind of fault on the way, if any."""
    if owner_map.is_trivial():
        return owner_map, ""
    if move is None:
        return None, UNKNOWN if len(new) else REDUCED
    if not isinstance(move, tuple):
        moved = move(owner_map)
        return moved, "" if moved is not None else MIXED
    kind, dims = "", []
    for d in owner_map.dims:
        to = move[d]
        if to < CONTRACTED:
            kind, to = MIXED, blended(to)
        dims.append(CONTRACTED if to >= 0 and new[to] != old[d] else to)
    gone = [d for d, to in zip(owner_map.dims, dims, strict=True) if to < 0]
    if not gone:
        return owner_map.on_dims(tuple(dims)), kind
    if owner_map.ids is not None:  # the entries that are summed together may all have one owner
        rest = from_grid(owner_map.sequence, common_owner_along(to_grid(owner_map, old), gone))
        if rest is not None:
            return _moved(rest, move, old, new)
    return None, MIXED if CONTRACTED in dims and len(new) else REDUCED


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
    return second if second.reaches_parameter and not first.reaches_parameter else first
