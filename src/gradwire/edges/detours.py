"""Backwards that gradwire runs inside the user's, and that count as part of it."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.private.aliasing import backward_id


class _State(threading.local):
    outer: int | None = None


_STATE = _State()


def users_backward() -> int:
    """Return the number of the backward that the user started."""
    return backward_id() if _STATE.outer is None else _STATE.outer


def detour(starts: list[Any], ends: list[Any], grads: list[Tensor]) -> Sequence[Tensor | None]:
    """Send `grads` from `starts` to `ends`, and keep the graph between them."""
    if not starts or not ends:
        return [None] * len(ends)
    before, _STATE.outer = _STATE.outer, users_backward()
    try:
        higher = torch.is_grad_enabled()
        return torch.autograd.grad(starts, ends, grads, True, higher, allow_unused=True)
    finally:
        _STATE.outer = before
