"""Carry dataset columns past a collator that would drop them or fail on them."""

import copy
import random
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradwire.core.arguments import brief, check_callable, check_name
from gradwire.core.errors import RoutingError
from gradwire.core.extras import require
from gradwire.integrations.placement import Placement, locate, locate_collated, parts_of
from gradwire.integrations.route_sources import Source, label_of, read

Collate = Callable[[list[Any]], Any]

_MAKE_IT_ITSELF = "Have the collator make this column itself, under a name that the rows lack."


@dataclass(frozen=True)
class Collator:
    """Calls the collator `inner`, then adds columns to its batch. It pickles, for workers.

    Attributes:
        columns: The source of each key to add. A name that no row has is read from the batch.
        tokens: The input whose tokens a per-token column lines up with.
        hidden: The columns to remove, both from the rows that `inner` gets and from its batch.
        shown: If given, the only columns that `inner` gets.
        truncation: Which of a longer list's values go with a row that was cut to this many tokens.
    """

    inner: Collate
    columns: Mapping[str, Source]
    tokens: str
    hidden: Collection[str]
    shown: Collection[str] | None = None
    truncation: slice | None = None

    def __call__(self, rows: Sequence[Any]) -> Any:
        batch = self.inner([self._stripped(row) for row in rows])
        if not isinstance(batch, MutableMapping):
            raise RoutingError(
                f"The collator returned a {type(batch).__name__}, which cannot take the columns. "
                "Have it return a dict."
            )
        added, values = {}, {}
        for key, source in self.columns.items():
            if isinstance(source, str) and source in batch and not _has(rows[0], source):
                added[key] = batch[source]
            else:
                label = label_of(key, source)
                values[key] = label, [row_value(read(source, row), label) for row in rows]
        if values:
            placement, lengths = self._locate(rows, batch)
            added |= {key: self._placed(*own, placement, lengths) for key, own in values.items()}
        for column in self.hidden:
            batch.pop(column, None)
        batch.update(added)
        return batch

    def _stripped(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        shown = row if self.shown is None else self.shown
        return {key: row[key] for key in row if key in shown and key not in self.hidden}

    def _locate(
        self, rows: Sequence[Any], batch: Mapping[str, Any]
    ) -> tuple[Placement, list[int] | None]:
        """Return where the rows are, and their numbers of tokens if they came with those."""
        # A decoder's inputs are made from the labels, position for position.
        name = "labels" if self.tokens == "decoder_input_ids" else self.tokens
        tensors = {key: part for key, part in parts_of(batch).items() if part.ndim}
        has_tokens = name in tensors
        if tensors and not has_tokens:
            name = max(tensors, key=lambda key: tensors[key].numel())
        own = [parts_of(row, list(tensors)) for row in rows]
        if tensors and (found := locate(own, tensors, name)):
            is_by_token = has_tokens and found.tokens is not None
            return found, [len(row[name]) for row in own] if is_by_token else None
        if len(rows) == 1:
            return Placement(torch.zeros(1, dtype=torch.long)), None
        with _same_random_numbers_afterwards():
            singles = [parts_of(self.inner([copy.copy(self._stripped(row))])) for row in rows]
        if tensors and (found := locate_collated(singles, tensors, name)):
            return found, None
        raise RoutingError(
            f"The rows cannot be found in the collated {name!r}, so nothing says which has which "
            f"route: the collator changes them at random, or by the other rows. {_MAKE_IT_ITSELF}"
        )

    def _placed(
        self, label: str, values: list[Tensor], placement: Placement, lengths: list[int] | None
    ) -> Tensor:
        if not any(value.ndim for value in values):
            return torch.stack(values)[placement.rows]
        if lengths is None:
            raise RoutingError(
                f"{label!r} has a value for each token, but the rows' {self.tokens!r} are not in "
                f"the collated batch as they were. {_MAKE_IT_ITSELF}"
            )
        kind, whole = torch.cat([value.reshape(-1) for value in values]).dtype, []
        for value, length in zip(values, lengths, strict=True):
            if value.ndim and self.truncation and len(value[self.truncation]) == length:
                value = value[self.truncation]
            if value.ndim and len(value) != length:
                raise wrong_length(label, len(value), length, self.tokens)
            whole.append(value.to(kind).expand(length))
        rows = placement.rows if placement.packed else placement.rows[:, None]
        return pad_sequence(whole, batch_first=True)[rows, placement.tokens]


@contextmanager
def _same_random_numbers_afterwards() -> Iterator[None]:
    """Keep further calls of a collator from changing what the rest of the run draws."""
    numpy: Any = require("numpy", "transformers")

    python, of_numpy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(of_numpy)


def _has(row: Any, column: str) -> bool:
    return isinstance(row, Mapping) and column in row


def wrong_length(label: str, values: int, length: int, tokens: str) -> RoutingError:
    """Return the error for a row whose list does not have a value for each token."""
    return RoutingError(
        f"{label!r} has {values} values in a row that has {length} tokens in {tokens!r}. Give one "
        "value for the row, or one for each token."
    )


def row_value(value: Any, label: str) -> Tensor:
    """Return one row's number, or its list of numbers, as a tensor."""
    advice = "Give a number or a bool, or a list with one for each token."
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RoutingError(f"{label!r} is {brief(value)} in one row. {advice}") from error
    if tensor.ndim > 1:
        raise RoutingError(f"{label!r} has shape {tuple(tensor.shape)} in one row. {advice}")
    return tensor


def with_columns(collator: Collate, *columns: str, tokens: str = "input_ids") -> Collate:
    """Return a collator that also batches `columns`, which `collator` itself never sees.

    A column holds a number for each row, or a list with one for each token. Lists are laid out as
    `collator` lays out the tokens: padded on either side, or packed into one row.

    Args:
        collator: Makes a dict of tensors from a list of dicts, as Hugging Face collators do.
        columns: The names of the columns.
        tokens: The column of tokens that the lists line up with.
    """
    check_callable(collator, "with_columns' collator")
    for column in (*columns, tokens):
        check_name(column, "A column's name")
    return Collator(collator, {column: column for column in columns}, tokens, columns)
