"""Convolutions in one to three dimensions: plain, grouped and transposed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradwire.kernels.call import Call
from gradwire.kernels.kernel import Gradients, KernelCall, KernelTraits, Needs


class Conv(NamedTuple):
    """`padding` may be `"same"` or `"valid"`. Only a transposed one has `output_padding`."""

    name: str
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None

    def traits(self) -> KernelTraits:
        return KernelTraits(is_linear=True)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        tail: tuple[Any, ...] = (self.dilation, self.groups)
        if self.output_padding is not None:
            tail = (self.output_padding, self.groups, self.dilation)
        out: Tensor = getattr(torch, self.name)(x, weight, bias, self.stride, self.padding, *tail)
        return out

    def row_dims(self, out_ndim: int) -> int:
        return out_ndim - 1 - len(self.stride)

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        if self.groups != 1 or weight_dim > 1:
            return None
        return (weight_dim == 0) == (self.output_padding is None), -1 - len(self.stride)

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return x, grad

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        rank = len(self.stride)
        if grad.ndim == rank + 1:
            x, grad = x[None], grad[None]
        bias = grad.sum([0, *range(2, grad.ndim)]) if needs[1] else None
        if not needs[0]:
            return None, bias
        padding = self.padding
        if isinstance(padding, str):
            reach = [d * (k - 1) for d, k in zip(self.dilation, shape[2:], strict=True)]
            total = reach if padding == "same" else [0] * rank
            padding = tuple(t // 2 for t in total)
            if any(t % 2 for t in total):  # an odd amount puts the extra zero at the end
                x = functional.pad(x, [n for t in reversed(total) for n in (0, t % 2)])
        weight = torch.ops.aten.convolution_backward(
            grad,
            x.to(grad.dtype),
            grad.new_empty(shape),  # only the weight's shape is read
            None,
            self.stride,
            padding,
            self.dilation,
            self.output_padding is not None,
            self.output_padding or (0,) * rank,
            self.groups,
            (False, True, False),
        )[1]
        return weight, bias


def parse(call: Call) -> KernelCall:
    """Read a call of `conv2d`, `conv_transpose2d` or their kind."""
    rank = int(call.name[-2])

    def per_axis(position: int, keyword: str, default: int) -> Any:
        value = call.get(position, keyword, default)
        if isinstance(value, str):
            return value
        value = tuple(value) if isinstance(value, (tuple, list)) else (value,)
        return value * rank if len(value) == 1 else value

    transposed = "transpose" in call.name
    kernel = Conv(
        call.name,
        per_axis(3, "stride", 1),
        per_axis(4, "padding", 0),
        per_axis(7 if transposed else 5, "dilation", 1),
        call.get(6, "groups", 1),
        per_axis(5, "output_padding", 0) if transposed else None,
    )
    return KernelCall(kernel, call.input, call.get(1, "weight"), call.get(2, "bias"))
