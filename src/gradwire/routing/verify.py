"""Check routing on the user's own model against one plain backward per region."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gradwire.core.errors import RoutingError
from gradwire.core.shards import gathered
from gradwire.routing.batch import Batch
from gradwire.routing.plan import Plan
from gradwire.routing.setting import Setting
from gradwire.routing.shares import FREE
from gradwire.routing.sites import Conditions
from gradwire.routing.unrouted import unrouted


@contextmanager
def _trial(model: nn.Module) -> Iterator[None]:
    """Start with no gradients; put gradients, buffers and generators back afterwards."""
    parameters = list(model.parameters())
    grads = [p.grad for p in parameters]
    buffers = [
        (m, n, b, b.clone()) for m in model.modules() for n, b in m.named_buffers(recurse=False)
    ]
    generators = [Conditions.now(device, True) for device in {p.device for p in parameters}]
    model.zero_grad()
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            buffer.data.copy_(values)  # keeps the version, for graphs that are pending
        for state in generators:
            state.rewind()


def _losses(fn: Callable[[], Tensor], plan: Plan) -> Tensor:
    losses = fn()
    if not isinstance(losses, Tensor) or losses.ndim != 1 or plan.size() not in (None, len(losses)):
        raise RoutingError(
            "router.verify needs fn() to return one loss per example, with shape (B,); got "
            f"{getattr(losses, 'shape', type(losses).__name__)}. Use reduction='none'."
        )
    return losses


def _gradients(setting: Setting) -> list[Tensor]:
    found = []
    for gate in setting.gates:
        parameter = gate.slot.get()
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        found.append(gathered(grad).to_dense())
    return found


def verify(
    model: nn.Module,
    setting: Setting,
    batch: Batch,
    plan: Plan,
    fn: Callable[[], Tensor],
    rtol: float | None,
    atol: float | None,
) -> None:
    """Raise unless the batch gives each region the gradient of its weighted losses."""
    plan.check_complete()
    if any(given.values.ndim == 2 for given in plan.taught.values()):
        raise RoutingError(
            "router.verify takes weights per example: a token's weight applies to its position, "
            "which no plain backward reproduces. Verify with one weight per example."
        )
    with _trial(model):
        with batch:
            losses = _losses(fn, plan)
        losses.sum().backward()
        routed = _gradients(setting)
    expected = [torch.zeros_like(grad) for grad in routed]
    for region in sorted({r for gate in setting.gates for r in gate.shares.regions}):
        with _trial(model):
            with unrouted(setting):
                losses = _losses(fn, plan)
            weights = 1 if region == FREE else plan.taught[region].values.to(losses)
            (losses * weights).sum().backward()
            for n, (gate, grad) in enumerate(zip(setting.gates, _gradients(setting), strict=True)):
                if region in gate.shares.regions:
                    expected[n] = grad.where(gate.shares.mask(region, grad.device), expected[n])

    sizes = [float(grad.abs().max()) if grad.numel() else 0.0 for grad in expected]
    wrong = []
    for gate, got, want, size in zip(setting.gates, routed, expected, sizes, strict=True):
        eps = max(torch.finfo(t.dtype).eps for t in (got, losses))
        if torch.is_autocast_enabled(got.device.type) and got.dtype != torch.float64:
            eps = torch.finfo(torch.get_autocast_dtype(got.device.type)).eps
        allowed = (eps**0.5 if rtol is None else rtol) * size
        allowed += min(10 * eps, 1e-3) * max(sizes) if atol is None else atol
        error = float((got - want).abs().max()) if got.numel() else 0.0
        if not error <= allowed:
            wrong.append(f"{gate.slot.name!r} (off by {error:.2g} of {size:.2g})")
    if wrong:
        raise RoutingError(
            f"Routing differs from one plain backward per region in {', '.join(wrong)}. Check "
            "that each loss depends on its own example alone, and every gw.mark_examples. Under "
            "autocast, call verify inside the autocast block or raise rtol."
        )
