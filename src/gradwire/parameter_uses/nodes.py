"""The autograd nodes of parameter uses, in eager code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.parameter_uses.one_number import is_twice_differentiable
from gradwire.parameter_uses.reduction import NodeRecord, RowReduction
from gradwire.torch_compat.autograd import direct_apply


class UseNode(torch.autograd.Function):
    """Passes the gradients of an op's results on unchanged, and sends parameters theirs.

    It takes `((record, reduction, saved, count), *results, *targets)`, with `count` results, and
    returns aliases of the results.
    """

    @staticmethod
    def forward(
        ctx: Any, use: tuple[NodeRecord, RowReduction, Sequence[Tensor], int], *tensors: Tensor
    ) -> Any:
        ctx.record, ctx.reduction, saved, count = use
        ctx.materialize_grads, ctx.to_save = False, saved
        # Unlike a view, a detached alias may be changed in place afterwards.
        if count == 1:
            return (tensors[0].detach(),)
        return tuple([tensor.detach() for tensor in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        reduction = ctx.reduction
        if torch.is_grad_enabled() and not is_twice_differentiable(ctx.record, reduction):
            raise reduction.second_derivative_error()
        if not reduction.is_ready:
            reduction.begin_backward()
        return None, *grads, *ctx.record.gradients(reduction, ctx.saved_tensors, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise RoutingError(
            "Forward-mode derivatives cannot pass a routed parameter. Compute them under "
            "torch.no_grad(), or remove the router for this call."
        )


apply_use_node = direct_apply(UseNode)


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, target: Tensor, passes: bool) -> Tensor:
        ctx.passes, ctx.materialize_grads = passes, False
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None, grad if ctx.passes else None, None


def redirect(value: Tensor, target: Tensor, passes: bool = True) -> Tensor:
    """Return an alias of `value` whose gradient goes to `target` if it `passes`, or is dropped."""
    alias: Tensor = _Redirect.apply(value, target, passes)
    return alias
