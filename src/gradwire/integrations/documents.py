"""Give each document of a packed batch its own row's values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether `position_ids` alone tell the documents of a batch's lines apart."""
    positions = batch.get("position_ids")
    has_positions = isinstance(positions, Tensor) and positions.ndim == 2
    return has_positions and "attention_mask" not in batch and bool(_starts(positions)[:, 1:].any())


def _starts(positions: Any) -> Tensor:
    """Flag the first token of each document."""
    positions = positions.cpu()
    return positions.diff(prepend=positions[:, :1]) != 1  # type: ignore[no-any-return]


def by_document(batch: Mapping[str, Tensor], keys: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the document of each token, and the values under `keys` for each document.

    A line's padding is numbered like a document, but has no labels, and has the values of the
    document before it. So it joins that one. It is not dropped, since a real document may look the
    same, and a loss of the user's own needs no labels.
    """
    starts = _starts(batch["position_ids"])
    document = starts.flatten().cumsum(0).view(starts.shape) - 1
    lines, first_tokens = starts.nonzero(as_tuple=True)
    labels, stands_alone = batch.get("labels"), starts.new_ones(len(lines))
    if isinstance(labels, Tensor) and labels.shape == starts.shape:
        stands_alone = first_tokens == 0
        stands_alone[document[labels.cpu() != -100]] = True
    found = {}
    for key in keys:
        values = batch[key].cpu().view(len(starts), -1).expand(starts.shape)
        first = values[lines, first_tokens]
        if (first[document] == values).all():
            found[key], stands_alone = first, stands_alone | (first != first.roll(1))
        else:  # each document gets its whole line's values, which are by token
            found[key] = values[lines]
    numbers = stands_alone.cumsum(0) - 1
    return numbers[document], {key: values[stands_alone] for key, values in found.items()}
