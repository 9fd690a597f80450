"""The weights that users give a region, checked and copied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError


class PerToken(NamedTuple):
    """What `per_token` returns."""

    weights: Any
    of: Tensor | None


def per_token(weights: Any, *, of: Tensor | None = None) -> PerToken:
    """Say that weights are one per token.

    A token's weight scales what parameters learn at its position, whichever losses it serves.

    Args:
        weights: Shape `(examples, tokens)`, also for a time-major model; bool or real.
        of: The input whose tokens these are, if not the first. Pass the very tensor that the
            model will get, and give the weights before the forward.
    """
    if of is not None and (not isinstance(of, Tensor) or of.ndim < 2):
        raise RoutingError(
            "per_token(of=...) takes the input tensor whose tokens are meant, with an example "
            f"axis and a token axis; got {getattr(of, 'shape', type(of).__name__)}."
        )
    return PerToken(weights, of)


def to_host(
    weights: Mapping[str, Any],
    flags: Mapping[str, Any],
    called: str = "The silence flags of region {!r}",
) -> list[Tensor]:
    """Copy weights, then silence flags, to the host, waiting for a device once at most.

    `called` is what messages call the flags, with a place for their name.
    """
    given = [_as_tensor("The weights of region {!r}", *item, False) for item in weights.items()]
    if flags:
        given += [_as_tensor(called, *item, True) for item in flags.items()]
    copies = _host_copies(given)
    for name, values in zip(weights, copies, strict=False):
        if values.is_floating_point() and not values.isfinite().all():
            raise RoutingError(
                f"The weights of region {name!r} hold NaN or infinity. Give finite numbers; "
                "0 or False excludes an example."
            )
    return copies


def _host_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one transfer for each device."""
    copies = [tensor.clone() if tensor.is_cpu else tensor for tensor in tensors]
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        own = [n for n, tensor in enumerate(tensors) if tensor.device == device]
        flat = [tensors[n].flatten().contiguous().view(torch.uint8) for n in own]
        for n, part in zip(own, torch.cat(flat).cpu().split(list(map(len, flat))), strict=True):
            copies[n] = part.clone().view(tensors[n].dtype).view(tensors[n].shape)
    return copies


def _as_tensor(called: str, name: str, value: Any, silence: bool) -> Tensor:
    tokens = isinstance(value, PerToken)
    value = value.weights if tokens else value
    if isinstance(value, Tensor):
        tensor = value.detach() if value.requires_grad else value
    else:
        try:
            plain = value.tolist() if hasattr(value, "tolist") else value
            tensor = torch.tensor(plain, device="cpu")
            if tensor.is_floating_point():  # the default dtype would round Python's floats
                tensor = torch.tensor(plain, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise RoutingError(
                f"{called.format(name)} are not numbers ({error}). Give a number, a list, an array "
                "or a tensor."
            ) from error
    if tensor.is_complex() or (silence and tensor.dtype != torch.bool and tensor.numel()):
        wanted = "bool" if silence else "bool or real"
        raise RoutingError(
            f"{called.format(name)} have dtype {tensor.dtype}. They must be {wanted}."
        )
    if tensor.ndim != 2 if tokens else tensor.ndim > 1:
        raise RoutingError(
            f"{called.format(name)} have shape {tuple(tensor.shape)}. Give one number, one per "
            "example with shape (B,), or gw.per_token(w) with w of shape (B, T)."
        )
    return tensor.bool() if silence else tensor
