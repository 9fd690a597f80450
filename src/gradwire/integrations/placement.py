"""Find where a collator has put each dataset row, by searching the batch for what the row holds.

A row is known by its *parts*: tensors by key, each with the shape of one line of the batch, or
shorter along some axes if the collator pads.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Parts = dict[str, Tensor]


class Placement(NamedTuple):
    """For each position of the collated input, the row that it came from and the token in it.

    Padding counts as the nearest token of its row: under left padding, a causal model's last pad
    predicts the row's first token, so it has a gradient. Without `tokens`, `rows` is by line.
    """

    rows: Tensor
    tokens: Tensor | None = None
    packed: bool = False


def parts_of(values: Any, keys: Sequence[str] | None = None) -> Parts:
    """Return the tensors in a row or a batch, on the host."""
    found = {}
    for key in values if isinstance(values, Mapping) else ():
        if keys is None or key in keys:
            try:
                found[key] = torch.as_tensor(values[key]).cpu()
            except (TypeError, ValueError, RuntimeError):
                continue
    return found


def unmasked(batch: Parts, name: str) -> Parts:
    """Undo a masked language model's collator, which hides tokens and keeps them as the labels."""
    ids, labels = batch[name], batch.get("labels")
    if labels is None or labels.shape != ids.shape or name == "labels":
        return batch
    return batch | {name: torch.where(labels == -100, ids, labels.to(ids))}


def locate(rows: Sequence[Parts], batch: Parts, name: str) -> Placement | None:
    """Find the rows in `batch[name]`, padded on either side and in any order, or packed in one."""
    if not all(name in row and row[name].ndim == batch[name].ndim - 1 for row in rows):
        return None
    for view in (batch, unmasked(batch, name)):
        is_padded = len(view[name]) == len(rows)
        if found := _padded(rows, view, name) if is_padded else _packed(rows, view[name], name):
            return found
    return None


def locate_collated(singles: Sequence[Parts], batch: Parts, name: str) -> Placement | None:
    """Do `locate`, given what the collator makes of each row alone. It may be several lines."""
    if not all(name in single and single[name].ndim for single in singles):
        return None
    count, lines = len(singles), len(singles[0][name])
    if lines == 1:
        for given in (singles, [unmasked(single, name) for single in singles]):
            rows = [{k: v[0] for k, v in one.items() if v.shape[:1] == (1,)} for one in given]
            if found := locate(rows, batch, name):
                return found
    elif len(batch[name]) == count * lines:
        by_line = {k: v for k, v in batch.items() if v.shape[:1] == (count * lines,)}
        # As with pairs of answers: each row's first line and then each one's second, or row by row.
        for grouped in (
            {k: v.unflatten(0, (lines, count)).transpose(0, 1) for k, v in by_line.items()},
            {k: v.unflatten(0, (count, lines)) for k, v in by_line.items()},
        ):
            if found := _padded(singles, grouped, name):
                return Placement(found.rows)
    # As with graphs: the rows' items one after another.
    pieces = batch[name].tensor_split(torch.tensor([len(s[name]) for s in singles]).cumsum(0)[:-1])
    is_joined = all(map(torch.equal, pieces, [single[name] for single in singles]))
    return Placement(torch.arange(count)) if is_joined else None


def _fits(part: Tensor, lines: Tensor, at_end: bool) -> Tensor:
    """Return whether each line begins, or ends, with a row's part."""
    sizes = list(zip(part.shape, lines.shape[1:], strict=False))
    if part.ndim != lines.ndim - 1 or any(own > whole for own, whole in sizes):
        return torch.zeros(len(lines), dtype=torch.bool)
    corner = lines[:, *[slice(whole - own, None) if at_end else slice(own) for own, whole in sizes]]
    is_same = (corner == part.to(corner.dtype)) | (corner.isnan() & part.isnan())
    return is_same.reshape(len(lines), part.numel()).all(1)


def _order(rows: Sequence[Parts], batch: Parts, name: str, at_end: bool) -> list[int] | None:
    """Return the row of each line, if every line has one."""
    lines, count = batch[name], len(rows)
    # A shortcut: if each row fits its own line, and the lines' sums all differ, none has moved.
    sums = lines.reshape(count, -1).sum(1).tolist()
    is_unmoved = all(_fits(row[name], lines[n, None], at_end) for n, row in enumerate(rows))
    if is_unmoved and len(set(sums)) == count:
        return list(range(count))
    # A row may be part of a longer one, or differ from another only in its labels. So each line
    # takes the row that it has the most of. Rows that tie are the same example.
    scores = torch.zeros(count, count, dtype=torch.long)
    for score, row in zip(scores, rows, strict=True):
        for key, part in row.items():
            if key in batch and batch[key].shape[:1] == (count,):
                score += _fits(part, batch[key], at_end) * part.numel()
        score.masked_fill_(~_fits(row[name], lines, at_end), -1)
    order = []
    for score in scores.T:
        if score[best := int(score.argmax())] < 0:
            return None
        order.append(best)
        scores[best] = -1
    return order


def _padded(rows: Sequence[Parts], batch: Parts, name: str) -> Placement | None:
    for at_end in (False, True):
        if (order := _order(rows, batch, name, at_end)) is None:
            continue
        if batch[name].ndim != 2:
            return Placement(torch.tensor(order))
        width, lengths = batch[name].shape[1], torch.tensor([[len(rows[n][name])] for n in order])
        tokens = torch.arange(width) - (width - lengths if at_end else 0)
        return Placement(torch.tensor(order), tokens.minimum(lengths - 1).clamp(min=0))
    return None


def _packed(rows: Sequence[Parts], collated: Tensor, name: str) -> Placement | None:
    if collated.ndim != 2 or len(collated) != 1:
        return None
    sequences = [row[name] for row in rows]
    if not _fits(torch.cat(sequences), collated, False):
        return None
    owners = torch.repeat_interleave(torch.tensor([len(ids) for ids in sequences]))
    tokens = torch.cat([torch.arange(len(ids)) for ids in sequences])
    nearest = torch.arange(collated.shape[1]).clamp(max=len(tokens) - 1)[None]
    return Placement(owners[nearest], tokens[nearest], True)
