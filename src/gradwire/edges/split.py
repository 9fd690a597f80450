"""The `outputs_for_params` side: one gradient for a layer's inputs, another for its parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from gradwire import ops
from gradwire.core.calls import Proceed
from gradwire.core.errors import GradwireError, RuleError
from gradwire.core.names import describe
from gradwire.core.open_batches import OPEN
from gradwire.core.private.aliasing import transforming
from gradwire.core.private.stores import forward_is_the_class_s, own_attributes
from gradwire.edges import split_nested, split_twice
from gradwire.edges.nests import Key, find
from gradwire.edges.nodes import Back
from gradwire.edges.ruling import Plan, RuleStation, warn_of_opaque
from gradwire.edges.station import Run

SIDE = "outputs_for_params"


def check_layer(name: str, module: nn.Module) -> None:
    """Refuse a container: its children's parameters do not see its output's gradient."""
    if isinstance(module, nn.MultiheadAttention):
        return
    for key, child in module.named_children():
        if key != "parametrizations" and next(child.parameters(), None) is not None:
            raise RuleError(
                f"{SIDE} is for a layer, but {describe(name, module)} is a container: its child "
                f"{key!r} has parameters. Select the layers, as in where=nn.Linear."
            )


def _conv(m: Any, x: Tensor) -> ops.Layer | None:
    if m.padding_mode != "zeros":
        return None
    tail = (m.output_padding, m.groups, m.dilation) if m.transposed else (m.dilation, m.groups)
    name = f"conv{'_transpose' if m.transposed else ''}{len(m.kernel_size)}d"
    return ops.parse(name, (x, m.weight, m.bias, m.stride, m.padding, *tail), {})


def _embedding(m: Any, x: Tensor) -> ops.Layer | None:
    options = (m.padding_idx, m.max_norm, m.norm_type, m.scale_grad_by_freq, m.sparse)
    return ops.parse("F.embedding", (x, m.weight, *options), {})


_LAYERS: dict[type, Callable[[Any, Tensor], ops.Layer | None]] = {
    nn.Linear: lambda m, x: ops.parse("linear", (x, m.weight, m.bias), {}),
    nn.Embedding: _embedding,
    nn.LayerNorm: lambda m, x: ops.parse(
        "layer_norm", (x, m.normalized_shape, m.weight, m.bias, m.eps), {}
    ),
    nn.RMSNorm: lambda m, x: ops.parse("rms_norm", (x, m.normalized_shape, m.weight, m.eps), {}),
    nn.GroupNorm: lambda m, x: ops.parse(
        "group_norm", (x, m.num_groups, m.weight, m.bias, m.eps), {}
    ),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _conv),
}


class SplitStation(RuleStation):
    """Takes the cheapest exact way: a kernel, two backwards of one graph, or two forwards."""

    def __init__(self, name: str, module: nn.Module, depth: int) -> None:
        super().__init__(name, module, depth)
        self.stock, self.attributes = forward_is_the_class_s(module), own_attributes(module)
        self.repeats = False
        """Whether two runs of the layer have been seen to agree."""

    def perform(
        self, plan: Plan, run: Run, proceed: Proceed, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if run is Run.EARLY:
            output = proceed(args, kwargs)
            plan.edges(SIDE, run, *find(output))
            return output
        if not torch.is_grad_enabled():
            return proceed(args, kwargs)
        tracing = torch.compiler.is_dynamo_compiling()
        if not tracing and transforming():
            raise GradwireError(
                f"The {SIDE} rule on {self.label} cannot run under torch.func. Use backward() or "
                "torch.autograd.grad."
            )

        def back_for(key: Key, output: Tensor) -> Back:
            back = plan.back(SIDE, key, output)
            return _whole if back is None else back

        if not OPEN.batches and (layer := self._layer(args, kwargs)) is not None:
            return _by_kernel(layer, back_for)
        if OPEN.batches or tracing:
            output = split_twice.run(self, back_for, proceed, args, kwargs)
        else:
            output = split_nested.run(self, back_for, proceed, args, kwargs)
        if not isinstance(output, Tensor):
            warn_of_opaque(self.label, SIDE, [output])
        return output

    def _layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ops.Layer | None:
        read = _LAYERS.get(type(self.module))
        if read is None or not self.stock or kwargs or len(args) != 1:
            return None
        x = args[0]
        plain = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
        return read(self.module, x) if plain else None


def _whole(grad: Tensor) -> Tensor:
    return grad


def _by_kernel(layer: ops.Layer, back_for: Callable[[Key, Tensor], Back]) -> Tensor:
    kernel, x, weight, bias = layer
    held = [None if p is None else p.detach() for p in (weight, bias)]
    output = kernel.forward(x, *held)
    if not any(p is not None and p.requires_grad for p in (weight, bias)):
        return output
    split: Tensor = _Split.apply(output, x, weight, bias, kernel, back_for((), output))
    return split


class _Split(Function):
    """Autograd computes the input's gradient from `output`, and a kernel the parameters'."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, x: Tensor, weight: Any, bias: Any, kernel: ops.Kernel, back: Back
    ) -> Tensor:
        ctx.kernel, ctx.back = kernel, back
        ctx.needs = (weight.requires_grad, bias is not None and bias.requires_grad)
        ctx.save_for_backward(x, weight, bias)
        if torch.compiler.is_dynamo_compiling():
            return output.clone()
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return (None,) * 6
        x, weight, bias = ctx.saved_tensors
        kernel = ctx.kernel
        rows = kernel.prepare(x, ctx.back(grad))
        grads = kernel.gradients(*rows, tuple(weight.shape), ctx.needs)
        if torch.compiler.is_dynamo_compiling() or not (
            torch.is_grad_enabled() and x.requires_grad
        ):
            return grad, None, *grads, None, None
        # For a second derivative, the input's gradient has to depend on the real weight.
        operands = [x.view_as(x), weight, bias]
        if kernel.autocasts:
            operands = [None if t is None else t.to(grad.dtype) for t in operands]
        again = kernel.forward(*operands)
        (grad_x,) = torch.autograd.grad(again, operands[0], grad, create_graph=True)
        return None, grad_x, *grads, None, None
