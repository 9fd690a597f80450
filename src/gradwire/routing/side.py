"""The node beside an op that passes its gradient on whole, and teaches the routed weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import RoutingError
from gradwire.routing.plan import Plan
from gradwire.routing.sites import Site


class Side(torch.autograd.Function):
    """Takes `((site, plan, saved, count), *results, *targets)`; returns aliases of the results."""

    @staticmethod
    def forward(ctx: Any, use: tuple[Site, Plan, Sequence[Tensor], int], *tensors: Tensor) -> Any:
        ctx.site, ctx.plan, saved, count = use
        ctx.targets = len(tensors) - count
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # Unlike a view, a detached alias accepts in-place ops.
        return tuple([t.detach() for t in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (1 + len(grads) + ctx.targets)
        if torch.is_grad_enabled():
            raise RoutingError(
                "A routed backward cannot be differentiated again (create_graph=True): the terms "
                "through the routed parameters would be missing. Run that forward, such as a "
                "gradient penalty's, under router.unrouted()."
            )
        plan = ctx.plan
        if not plan.ready:
            plan.begin_backward()
        return None, *grads, *ctx.site.gradients(plan, ctx.saved_tensors, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise RoutingError(
            "Forward-mode derivatives cannot pass a routed parameter. Compute them under "
            "torch.no_grad(), or remove the router for this call."
        )


class Tie(torch.autograd.Function):
    """Takes `(value, target, passes)`: an alias of `value` whose gradient goes to `target`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, target: Tensor, passes: bool) -> Tensor:
        ctx.passes = passes
        return value.clone() if torch.compiler.is_dynamo_compiling() else value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad if ctx.passes else None, None
