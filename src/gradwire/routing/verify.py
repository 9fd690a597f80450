"""Check routing on the user's own model against one plain backward per region."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.errors import RoutingError
from gradwire.core.tensors.shards import gathered
from gradwire.engine.attachment import ModelAttachment
from gradwire.parameter_uses.partition import NO_REGION
from gradwire.parameter_uses.replay import OpEnvironment
from gradwire.routing.batch import Batch, Weights
from gradwire.routing.batch_weights import BatchWeights
from gradwire.routing.unrouted import unrouted


@contextmanager
def _without_lasting_effect(model: nn.Module) -> Iterator[None]:
    """Start with no gradients; put gradients, buffers and generators back afterwards."""
    parameters = list(model.parameters())
    grads = [p.grad for p in parameters]
    buffers = [
        (m, n, b, b.clone()) for m in model.modules() for n, b in m.named_buffers(recurse=False)
    ]
    generators = [OpEnvironment.now(device, True) for device in {p.device for p in parameters}]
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


def _losses(fn: Callable[[], Tensor], batch: Batch) -> Tensor:
    losses, size = fn(), batch._state.sizes.examples()
    if not isinstance(losses, Tensor) or losses.ndim != 1 or size not in (None, len(losses)):
        raise RoutingError(
            "router.verify needs fn() to return one loss per example, with shape (B,); got "
            f"{getattr(losses, 'shape', type(losses).__name__)}. Use reduction='none'."
        )
    return losses


def _gradients(attachment: ModelAttachment) -> list[Tensor]:
    found = []
    for gates in attachment.gates:
        parameter = gates.slot.get()
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        found.append(gathered(grad).to_dense())
    return found


def _eps_of_products(model: nn.Module, device: torch.device) -> float:
    """Return the precision to which float32 factors are rounded, as under TF32, or else 0."""
    backends: Any = torch.backends
    kinds = [backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul]
    library = backends.cudnn if device.type == "cuda" else backends.mkldnn
    if any(parameter.ndim > 2 for parameter in model.parameters()):
        kinds.append(library.conv)
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        kinds.append(library.rnn)
    return max({"tf32": 2**-10, "bf16": 2**-7}.get(kind.fp32_precision, 0.0) for kind in kinds)


def _precision(model: nn.Module, grad: Tensor, losses: Tensor) -> float:
    """Return the relative rounding error of the least precise step behind a gradient."""
    if torch.is_autocast_enabled(grad.device.type) and grad.dtype != torch.float64:
        return torch.finfo(torch.get_autocast_dtype(grad.device.type)).eps
    eps = max(torch.finfo(t.dtype).eps for t in (grad, losses))
    return max(eps, _eps_of_products(model, grad.device)) if grad.dtype == torch.float32 else eps


def _one_backward_per_region(
    model: nn.Module, attachment: ModelAttachment, fn: Callable[[], Tensor], given: BatchWeights
) -> list[Tensor]:
    """Return the gradient that plain autograd gives each routed parameter."""
    every, expected = attachment.gates, list[Tensor]()
    for region in sorted({r for gates in every for r in gates.partition.regions}):
        with _without_lasting_effect(model):
            with unrouted(attachment):
                losses = fn()
            factor = 1 if region == NO_REGION else given.weights[region].values.to(losses)
            (losses * factor).sum().backward()
            grads = _gradients(attachment)
        expected = expected or [torch.zeros_like(grad) for grad in grads]
        for n, (gates, grad) in enumerate(zip(every, grads, strict=True)):
            if region in gates.partition.regions:
                expected[n] = grad.where(gates.partition.mask(region, grad.device), expected[n])
    return expected


def verify(
    model: nn.Module,
    attachment: ModelAttachment,
    names: list[str],
    weights: Weights,
    fn: Callable[[], Tensor],
    rtol: float | None,
    atol: float | None,
) -> None:
    """Raise unless the batch gives each region the gradient of its weighted losses."""
    batch = Batch(attachment, names, weights, None, lambda counts: None)
    given = batch._sum.weights
    given.check_complete()
    if any(own.values.ndim == 2 for own in given.weights.values()):
        raise RoutingError(
            "router.verify takes weights per example: a token's weight applies to its position, "
            "which no plain backward reproduces. Verify with one weight per example."
        )
    with _without_lasting_effect(model):
        with batch:
            losses = _losses(fn, batch)
        losses.sum().backward()
        routed = _gradients(attachment)
    expected = _one_backward_per_region(model, attachment, lambda: _losses(fn, batch), given)
    sizes = [float(grad.abs().max()) if grad.numel() else 0.0 for grad in expected]
    wrong = []
    for gates, got, want, size in zip(attachment.gates, routed, expected, sizes, strict=True):
        eps = _precision(model, got, losses)
        allowed = (eps**0.5 if rtol is None else rtol) * size
        allowed += min(10 * eps, 1e-3) * max(sizes) if atol is None else atol
        error = float((got - want).abs().max()) if got.numel() else 0.0
        if not error <= allowed:
            wrong.append(f"{gates.slot.name!r} (off by {error:.2g} of {size:.2g})")
    if wrong:
        raise RoutingError(
            f"Routing differs from one plain backward per region in {', '.join(wrong)}. Check "
            "that each loss depends on its own example alone, and every gw.mark_examples. Under "
            "autocast, call verify inside the autocast block or raise rtol."
        )
