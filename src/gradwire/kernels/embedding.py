"""Embedding look-ups."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.kernels.call import Call
from gradwire.kernels.kernel import Gradients, KernelCall, KernelTraits, Needs


class Embedding(NamedTuple):
    """The arguments of `F.embedding`, in its order."""

    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def traits(self) -> KernelTraits:
        return KernelTraits(
            is_lookup=True, is_sparse=self.sparse, mixes_rows=self.scale_grad_by_freq
        )

    def forward(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.embedding(
            x,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )

    def row_dims(self, out_ndim: int) -> int:
        return out_ndim - 1

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        return (True, -1) if weight_dim == 1 else None

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        if self.scale_grad_by_freq:
            grad = grad / torch.bincount(x.flatten())[x].unsqueeze(-1)
        return x, grad

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        padding = -1 if self.padding_idx is None else self.padding_idx % shape[0]
        backward = torch.ops.aten.embedding_backward
        return backward(grad, x, shape[0], padding, False, self.sparse), None


def parse(call: Call) -> KernelCall:
    """Read a call of `F.embedding`."""
    kernel = Embedding(
        call.get(2, "padding_idx"),
        call.get(3, "max_norm"),
        call.get(4, "norm_type", 2.0),
        call.get(5, "scale_grad_by_freq", False),
        call.get(6, "sparse", False),
    )
    return KernelCall(kernel, call.input, call.get(1, "weight"), None)
