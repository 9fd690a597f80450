"""Index a grid of owners on the host where that needs no wait, although the index is on a device.

Owners on the host can be checked at once, and let the backward leave out excluded rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.torch_compat.tensors import base_of, version

_ranges = WeakIdKeyDictionary()
"""For each `torch.arange` on a device, the same on the host."""


def note_range(made: Tensor, func: Callable[..., Tensor], args: Any, kwargs: Any) -> None:
    """Remember the values of an integer range that `func(*args, **kwargs)` has made on a device."""
    takes_tensors = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    if not (made.is_floating_point() or made.is_inference() or takes_tensors):
        _ranges[made] = func(*args, **kwargs | {"device": "cpu"})


def on_host_if_known(index: Tensor) -> Tensor:
    """Return an index on the host if it is a view of a range that nothing has written to."""
    if index.is_cpu or torch.compiler.is_dynamo_compiling():
        return index
    known = _ranges.get(base_of(index))
    if known is None or version(index) or index.dtype != known.dtype:
        return index
    return known.as_strided(index.shape, index.stride(), index.storage_offset())  # type: ignore[no-any-return]


def on_host_unless_traced(mask: Tensor) -> Tensor:
    """Copy a mask that selects entries. Its op waits for the device anyway, to count them."""
    return mask if mask.is_meta or torch.compiler.is_dynamo_compiling() else mask.cpu()
