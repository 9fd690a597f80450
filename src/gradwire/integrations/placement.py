"""Find where a collator has put each dataset row, by searching the batch for its tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TokenPlacement(NamedTuple):
    """For each position of the collated input, the row that it came from and the token in it.

    Padding counts as the nearest token of its row: under left padding, a causal model's last pad
    predicts the row's first token, so it has a gradient.
    """

    rows: Tensor
    tokens: Tensor
    packed: bool


def _ids(value: Any) -> Tensor | None:
    """Return one row's tokens, if that is what the value is."""
    try:
        ids = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        return None
    return ids if ids.ndim == 1 else None


def locate(rows: Sequence[Any], batch: Mapping[str, Any], name: str) -> TokenPlacement | None:
    """Find the rows in `batch[name]`, padded on either side and in any order, or packed in one."""
    collated = batch.get(name)
    own = [_ids(row.get(name)) if isinstance(row, Mapping) else None for row in rows]
    sequences = [ids for ids in own if ids is not None]
    if not (isinstance(collated, Tensor) and collated.ndim == 2 and len(sequences) == len(rows)):
        return None
    views = [collated.cpu()]
    # A masked language model's collator hides tokens, and keeps them as the labels.
    if isinstance(labels := batch.get("labels"), Tensor) and labels.shape == collated.shape:
        views.append(torch.where(labels == -100, collated, labels.to(collated)).cpu())
    for view in views:
        if len(view) != len(rows):
            found = _packed(sequences, view)
        else:
            found = _padded(sequences, view, list(range(len(rows))))
            found = found or _padded(sequences, view, _order(sequences, view))
        if found:
            return found
    return None


def _fits_at_ends(ids: Tensor, line: Tensor) -> list[bool]:
    """Whether a line of the batch begins with a row's tokens, and whether it ends with them."""
    spare = len(line) - len(ids)
    return [spare >= 0 and bool((line[at : at + len(ids)] == ids).all()) for at in (0, spare)]


def _order(sequences: list[Tensor], collated: Tensor) -> list[int]:
    """Choose a row for each line: the longest that fits, since a short one may be part of it."""
    waiting, order = list(range(len(sequences))), []
    for line in collated:
        fit = [any(_fits_at_ends(sequences[row], line)) * len(sequences[row]) for row in waiting]
        order.append(waiting.pop(fit.index(max(fit))))
    return order


def _padded(sequences: list[Tensor], collated: Tensor, order: list[int]) -> TokenPlacement | None:
    sides = [_fits_at_ends(sequences[row], line) for row, line in zip(order, collated, strict=True)]
    right, left = (all(side) for side in zip(*sides, strict=True))
    if not (right or left):
        return None
    width, lengths = collated.shape[1], torch.tensor([[len(sequences[row])] for row in order])
    tokens = torch.arange(width) - (0 if right else width - lengths)
    rows = torch.tensor(order)[:, None].expand(-1, width)
    return TokenPlacement(rows, tokens.minimum(lengths - 1).clamp(min=0), False)


def _packed(sequences: list[Tensor], collated: Tensor) -> TokenPlacement | None:
    joined = torch.cat(sequences)[None]
    if joined.shape != collated.shape or not (joined == collated).all():
        return None
    lengths = torch.tensor([len(ids) for ids in sequences])
    tokens = torch.cat([torch.arange(len(ids)) for ids in sequences])
    return TokenPlacement(torch.repeat_interleave(lengths)[None], tokens[None], True)
