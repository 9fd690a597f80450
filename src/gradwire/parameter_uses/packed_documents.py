"""Warn about weights for each token of packed documents that can attend to each other.

A token's weight scales its row, which also carries the losses of the tokens that read it.
"""

import warnings
from typing import Any

from torch import Tensor

from gradwire.core.errors import GradwireWarning


def warn_if_documents_attend(position_ids: object, output: Any) -> None:
    """Check one call of a language model, by its `position_ids` and what it has returned.

    Hugging Face's models mask one packed document from the next only if they keep no cache: see
    `_preprocess_mask_arguments` in `transformers/masking_utils.py`.
    """
    if not isinstance(position_ids, Tensor) or getattr(output, "past_key_values", None) is None:
        return
    # Left padding has the position 1, so a 0 after a 1 may be no boundary.
    if ((position_ids[..., 1:] == 0) & (position_ids[..., :-1] > 1)).any():
        warnings.warn(
            "These position_ids pack several documents into a row, but a model that keeps a cache "
            "lets them attend to each other. One document's loss then teaches the regions of "
            "another. Call the model with use_cache=False.",
            GradwireWarning,
            stacklevel=2,
        )
