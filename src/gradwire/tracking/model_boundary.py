"""Where examples enter the model: the inputs of an outermost call."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradwire.core.errors import RoutingError
from gradwire.tracking.example_values import NO_TOKENS
from gradwire.tracking.op_rules.recurrent import packed_cells
from gradwire.tracking.owner_map import EXAMPLES, along, from_grid
from gradwire.tracking.tags import SHARED, UNKNOWN, ExampleTag, lost
from gradwire.tracking.tracker import ExampleTracker
from gradwire.tracking.untagged_tensors import is_from_earlier_batch

Input = Tensor | PackedSequence


def tensor_of(value: Input) -> Tensor:
    """Return a tensor itself, or a packed sequence's data."""
    return value.data if isinstance(value, PackedSequence) else value


def input_tag(value: Input, batch_dim: int, sequence: int | None) -> tuple[ExampleTag, int, int]:
    """Return an input's tag, its number of examples and its number of tokens.

    With `None` for `sequence`, its tokens are not followed.
    """
    if isinstance(value, PackedSequence):
        return _packed_tag(value, sequence)
    if not -value.ndim <= batch_dim < value.ndim:
        raise RoutingError(
            f"An input of shape {tuple(value.shape)} has no axis {batch_dim} for the examples. "
            "Set batch_dim in gw.route, or say that this input holds none with "
            "gw.mark_examples(tensor, None)."
        )
    shape, dim = value.shape, batch_dim % value.ndim
    examples = along(EXAMPLES, dim, shape[dim])
    if sequence is None or value.ndim < 2:
        return ExampleTag(examples), shape[dim], NO_TOKENS
    time = 1 if dim == 0 else 0
    return ExampleTag(examples, (along(sequence, time, shape[time]),)), shape[dim], shape[time]


def _packed_tag(packed: PackedSequence, sequence: int | None) -> tuple[ExampleTag, int, int]:
    time, column = packed_cells(packed.batch_sizes).nonzero().unbind(1)
    if packed.sorted_indices is not None:
        column = packed.sorted_indices[column]
    shape = [-1] + [1] * (packed.data.ndim - 1)
    tokens = None if sequence is None else from_grid(sequence, time.view(shape))
    tag = ExampleTag(from_grid(EXAMPLES, column.view(shape)), () if tokens is None else (tokens,))
    return tag, int(packed.batch_sizes[0]), len(packed.batch_sizes)


def tag_inputs(
    tracker: ExampleTracker, inputs: list[tuple[str, Input]], replaced: list[tuple[Tensor, object]]
) -> Tensor | None:
    """Tag the inputs, given as `(path, value)`, and return the one that counts as the first.

    Each tensor whose tag changes is appended to `replaced`, with the tag that it had.
    """
    first: Tensor | None = None
    size = -1
    for path, value in inputs:
        tensor = tensor_of(value)
        if tracker.has_other_tag(tensor) or _is_shared(tracker.tags.get(tensor)):
            continue
        if first is not None:
            tag = _further_input_tag(tracker, path, value, first, size)
        elif tensor.ndim == 0 and len(inputs) > 1:  # such as the time of an ODE
            continue
        elif _is_unmarked_list(tracker, path, inputs):
            first, tag = tensor, lost("a list that gw.mark_examples(items, 0) did not get", False)
        else:
            first = tensor
            tag, size = _first_input_tag(tracker, value)
        if tag is not None:
            replaced.append((tensor, tracker.tags.get(tensor)))
            tracker.tags.set(tensor, tag)
    return first


def _is_unmarked_list(tracker: ExampleTracker, path: str, inputs: list[tuple[str, Input]]) -> bool:
    """Whether the weights fit a list's length, and not the example axis of its first item."""
    batch, first = tracker.batch, dict(inputs)[path]
    if path.count("[") < 2 or not path.endswith("[0]") or not isinstance(first, Tensor):
        return False
    size, dim = batch.sizes.examples(), batch.model.batch_dim
    items = [other for other, _ in inputs if other.startswith(path[:-2])]
    fits = -first.ndim <= dim < first.ndim and first.shape[dim] == size
    return len(items) == size and not fits and tracker.tag_of(first) is None


def _is_shared(tag: object) -> bool:
    return isinstance(tag, str) and tag == SHARED


def _first_input_tag(tracker: ExampleTracker, value: Input) -> tuple[ExampleTag | None, int]:
    """Return the first input's new tag, or `None` if its own stays; and the number of examples."""
    batch, old = tracker.batch, tracker.tag_of(tensor_of(value))
    sequence = 0 if batch.follows_tokens else None
    is_earlier = old is not None and is_from_earlier_batch(old)
    if old is None or is_earlier or old.is_tentative() or _lost_in_preprocessing(old):
        tag, examples, tokens = input_tag(value, batch.model.batch_dim, sequence)
        batch.sizes.add_input(examples, 0, tokens)
        return tag.reaching(is_earlier), examples
    if batch.sizes.at_least:  # with stated owners, a length says nothing about further inputs
        return None, -1
    lacks_tokens = batch.follows_tokens and all(t.sequence != 0 for t in old.tokens)
    is_data = not old.reaches_parameter and tensor_of(value).ndim > 1
    if lacks_tokens and is_data and old.examples is not None:
        own, examples, tokens = input_tag(value, batch.model.batch_dim, sequence)
        if own.examples is not None and old.examples.equals(own.examples):
            batch.sizes.add_input(examples, 0, tokens)
            return old._replace(tokens=(*old.tokens, *own.tokens)), batch.sizes.examples() or -1
    return None, batch.sizes.examples() or -1


def _lost_in_preprocessing(tag: ExampleTag) -> bool:
    is_lost = tag.examples is None and tag.fault is not None and tag.fault.kind == UNKNOWN
    return is_lost and not tag.reaches_parameter


def _further_input_tag(
    tracker: ExampleTracker, path: str, value: Input, first: Tensor, size: int
) -> ExampleTag | None:
    """Guess that an untagged further input holds examples too, if its shape allows that."""
    batch, batch_dim = tracker.batch, tracker.batch.model.batch_dim
    if tracker.tag_of(tensor_of(value)) is not None:
        return None
    if isinstance(value, Tensor) and not _may_hold_examples(value, batch_dim, size, first):
        return None
    batch.last_sequence -= 1
    sequence = batch.last_sequence if batch.follows_tokens else None
    own, examples, tokens = input_tag(value, batch_dim, sequence)
    if examples != size:
        return None
    as_long_as_the_first = any(s == 0 and t == tokens for _, s, t in batch.sizes.inputs)
    return ExampleTag(own.examples, own.tokens if as_long_as_the_first else (), False, (path,))


def _may_hold_examples(tensor: Tensor, batch_dim: int, size: int, first: Tensor) -> bool:
    if not -tensor.ndim <= batch_dim < tensor.ndim or tensor.shape[batch_dim] != size or size == 1:
        return False
    if tensor.ndim == 1:  # labels, unless another axis of the first input has that length too
        return sum(1 for n in first.shape if n == size) == 1
    is_square = tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]
    return not (is_square and (tensor.is_floating_point() or tensor.dtype == torch.bool))  # a mask
