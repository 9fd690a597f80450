"""Private facts about Hugging Face's `Trainer`."""

from typing import Any


def model_columns(trainer: Any) -> list[str]:
    """Return the columns that `remove_unused_columns` keeps. Subclasses choose their own."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)
