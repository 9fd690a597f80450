"""How many examples and tokens a batch has, and whether its values fit those numbers."""

from gradwire.core.errors import RoutingError
from gradwire.tracking.devices import is_readable
from gradwire.tracking.example_values import ExampleValues
from gradwire.tracking.owner_map import (
    EXAMPLES,
    PADDING,
    Shape,
    may_contain,
)
from gradwire.tracking.tags import ExampleTag, RowLayout

NO_TOKENS = -1
"""The length of an input whose tokens are not followed."""


class BatchSizes:
    """The numbers of examples and tokens in a batch's inputs, which its values must match."""

    def __init__(self) -> None:
        self.inputs: tuple[tuple[int, int, int], ...] = ()
        """`(examples, sequence, tokens)` for each different input."""
        self.min_examples = 0
        """The number of examples that stated owners need. Further ones may have no rows."""
        self.has_owners = self.has_padding = False
        """Whether any tensor that the batch may read has stated owners, and padding among them."""
        self.stated: tuple[RowLayout, ...] = ()
        """The running call's inputs whose owners were stated, such as a graph's nodes."""
        self.values: tuple[ExampleValues, ...] = ()
        self._checked: tuple[object, object] = (None, None)

    def add_input(self, examples: int, sequence: int, tokens: int) -> None:
        """Note an input's lengths."""
        if not any(b == examples and s == sequence and t == tokens for b, s, t in self.inputs):
            self.inputs += ((examples, sequence, tokens),)

    def add_tagged(self, tag: object) -> None:
        """Note the lengths of a tensor whose axes the user has stated."""
        if not isinstance(tag, ExampleTag) or tag.examples is None:
            return
        _, dims, _, size, ids = tag.examples
        if ids is not None and (dims or size == 1):  # and not an item of a list; see `_item_of`
            self.add_possible(tag)
            if is_readable(ids):
                self.min_examples, self._checked = (
                    max(self.min_examples, int(ids.max()) + 1),
                    (None, None),
                )
        elif tag.tokens:
            self.add_input(size, tag.tokens[0].sequence, tag.tokens[0].size)
        else:
            self.add_input(size, EXAMPLES, NO_TOKENS)

    def add_possible(self, tag: object) -> None:
        """Note a tensor that the user has marked, and that the batch may or may not read."""
        if isinstance(tag, ExampleTag) and tag.examples and tag.examples.ids is not None:
            self.has_owners = True
            self.has_padding = self.has_padding or may_contain(tag.examples, PADDING)

    def examples(self) -> int | None:
        """Return the number of examples, if an input or some values have shown it."""
        if self.inputs:
            return self.inputs[0][0]
        for given in self.values:
            if given.values.ndim:
                return given.values.shape[0]
        return self.min_examples or None

    def check(self) -> None:
        """Refuse values whose shape does not fit the inputs, or the other values."""
        if self._checked[0] is self.inputs and self._checked[1] is self.values:
            return
        for values, sequence, label in self.values:
            if not (shape := values.shape):
                continue
            if shape[0] < self.min_examples:
                raise RoutingError(
                    f"{label} was given shape {tuple(shape)}, but gw.mark_examples got owners up "
                    f"to {self.min_examples - 1}. Number the examples from 0, and give each a "
                    "value."
                )
            is_compared = False
            for examples, of, tokens in self.inputs:
                if of == sequence or len(shape) == 1:
                    _check_shape(label, shape, examples, tokens)
                    is_compared = True
            if not is_compared:
                _check_shape(label, shape, self.examples() or 0, NO_TOKENS)
        self._checked = self.inputs, self.values


def _check_shape(label: str, shape: Shape, examples: int, tokens: int) -> None:
    by_token = len(shape) == 2 and tokens != NO_TOKENS
    if shape[0] != examples or (by_token and shape[1] != tokens):
        raise RoutingError(
            f"{label} was given shape {tuple(shape)}, but the batch has {examples} "
            f"examples{f' of {tokens} tokens' if by_token else ''}. Give one weight or label "
            "for each, repeated if beam search repeats them. If examples lie along another axis "
            "of the first input, set batch_dim."
        )
