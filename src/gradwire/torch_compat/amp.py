"""A `GradScaler`'s current scale. Its public getter synchronises with the device."""

from typing import Any

import torch
from torch import Tensor


def start_scaler(scaler: Any) -> None:
    """Have the scaler make its scale now, so that a compiled graph can take it as an input."""
    device = torch.device(scaler._device)
    if scaler.is_enabled() and scaler._scale is None and device.type == "cpu":
        scaler.scale(torch.ones((), device=device))  # an accelerator's index is not known yet


def scale_of(scaler: Any) -> Tensor | None:
    """Return the live scale, or `None` if there is no scaler, or it has scaled nothing."""
    scale: Tensor | None = None if scaler is None or not scaler._enabled else scaler._scale
    return scale
