"""Run rules on a gradient, and check what they return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RuleError
from gradwire.core.private.scaling import scale_of
from gradwire.edges.labels import Place, where
from gradwire.rules import BuiltinRule

_RETURN = "A rule takes one gradient and returns one tensor of the same shape"


def apply_rules(steps: Sequence[Any], scaler: Any, place: Place, grad: Tensor) -> Tensor:
    """Return the gradient after all the rules."""
    if grad.is_sparse:
        return _on_sparse(steps, scaler, place, grad)
    scale = None if scaler is None else scale_of(scaler)
    ruled = grad if scale is None else unscaled(grad, scale)
    for step in steps:
        ruled = _apply(step, place, ruled)
    if scale is None:
        return ruled
    # Whatever the rules made of an overflow, the scaler has to see it.
    return torch.where(grad.isfinite(), (ruled * scale.to(grad.device)).to(grad.dtype), grad)


def unscaled(grad: Tensor, scale: Tensor) -> Tensor:
    """Divide by the scale, in at least float32: the true gradient may be too small for float16."""
    return (grad.float() if grad.element_size() < 4 else grad) / scale.to(grad.device)


def _apply(rule: Any, place: Place, grad: Tensor) -> Tensor:
    builtin = isinstance(rule, BuiltinRule)
    try:
        # Other branches may share this gradient, so a user's function gets its own.
        result = rule(grad if builtin else grad.clone())
    except Exception as error:
        cause = str(error) if isinstance(error, RuleError) else f"it raised {error!r}. {_RETURN}."
        raise RuleError(f"The rule {_name(rule)} on {where(place)} failed: {cause}") from error
    if not builtin:
        _check(rule, place, grad, result)
    ruled: Tensor = result if result.dtype == grad.dtype else result.to(grad.dtype)
    return ruled


def _check(rule: Any, place: Place, grad: Tensor, result: Any) -> None:
    if not isinstance(result, Tensor):
        found = "None" if result is None else f"a {type(result).__name__}"
        raise RuleError(
            f"The rule {_name(rule)} on {where(place)} returned {found}. {_RETURN}: end it with "
            "`return grad`. To stop a gradient, use gw.rules.block()."
        )
    if not grad.is_nested and result.shape != grad.shape:
        raise RuleError(
            f"The rule {_name(rule)} on {where(place)} returned shape {tuple(result.shape)} for a "
            f"gradient of shape {tuple(grad.shape)}. {_RETURN}."
        )
    if result.device != grad.device:
        raise RuleError(
            f"The rule {_name(rule)} on {where(place)} returned a tensor on {result.device} for a "
            f"gradient on {grad.device}. Move it with `.to(grad.device)`."
        )


def _name(rule: Any) -> str:
    return getattr(rule, "__name__", None) or repr(rule)


def _on_sparse(steps: Sequence[Any], scaler: Any, place: Place, grad: Tensor) -> Tensor:
    """Rules see the dense gradient. The result is sparse again, and keeps the rows it had."""
    grad = grad.coalesce()
    ruled = apply_rules(steps, scaler, place, grad.to_dense()).to_sparse(grad.sparse_dim())
    zeros = torch.zeros_like(grad.values())
    rows = torch.sparse_coo_tensor(grad.indices(), zeros, grad.shape, check_invariants=False)
    return (ruled + rows).coalesce()
