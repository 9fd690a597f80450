"""A `GradScaler`'s current scale. Its public getter synchronises with the device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def start_scaler(scaler: Any, devices: Iterable[torch.device] = ()) -> None:
    """Have the scaler make its scale now, so that a compiled graph can take it as an input.

    It goes on the first of `devices` that is of the scaler's type, or else on the current one.
    """
    if scaler.is_enabled() and scaler._scale is None:
        current = torch.device(scaler._device)
        device = next((device for device in devices if device.type == current.type), current)
        scaler.scale(torch.ones((), device=device))


def scale_of(scaler: Any) -> Tensor | None:
    """Return the live scale, or `None` if there is no scaler, or it has scaled nothing."""
    scale: Tensor | None = None if scaler is None or not scaler._enabled else scaler._scale
    return scale
