"""See the ops inside PyTorch's composite Python functions, which a mode is shown as one call."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import functional

from gradwire.core.private.dispatch import opened

# Copied ahead, since Dynamo cannot make a function while it traces.
_OPENED: dict[str, Callable[..., Any]] = {
    name: opened(func)
    for name in (
        "gaussian_nll_loss",
        "grouped_mm",
        "gumbel_softmax",
        "local_response_norm",
        "multi_head_attention_forward",
        "multilabel_soft_margin_loss",
        "normalize",
    )
    if isinstance(func := getattr(functional, name, None), FunctionType)
}


def inside(name: str) -> Callable[..., Any] | None:
    """Return a copy of the function of this name whose ops can be followed one by one."""
    return _OPENED.get(name)
