"""Layer, RMS, group, instance and batch norms."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradwire.ops.call import Call
from gradwire.ops.kernel import Gradients, Layer, Needs


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


class FeatureNorm(NamedTuple):
    """A norm over the trailing axes, with one weight for each of their entries."""

    centred: bool
    shape: tuple[int, ...]
    eps: float | None
    autocasts: bool = False

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.centred:
            assert self.eps is not None
            return functional.layer_norm(x, self.shape, weight, bias, self.eps)
        return functional.rms_norm(x, list(self.shape), weight, self.eps)

    def row_dims(self, out_ndim: int) -> int:
        return out_ndim - len(self.shape)

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        return None

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return x, grad

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        grad = _wide(grad).reshape(-1, *self.shape)
        weight = None
        if needs[0]:
            normal = self.forward(_wide(x), None, None).reshape(grad.shape)
            weight = (normal * grad).sum(0)
        return weight, grad.sum(0) if needs[1] else None


class ChannelNorm(NamedTuple):
    """A group, instance or batch norm, with one weight for each channel.

    `fresh` is whether it normalises by the input's own statistics, not by `mean` and `var`.
    """

    kind: str
    eps: float
    groups: int = 0
    mean: Tensor | None = None
    var: Tensor | None = None
    fresh: bool = True
    momentum: float = 0.0
    autocasts: bool = False

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.kind == "group":
            return functional.group_norm(x, self.groups, weight, bias, self.eps)
        norm = functional.batch_norm if self.kind == "batch" else functional.instance_norm
        return norm(x, self.mean, self.var, weight, bias, self.fresh, self.momentum, self.eps)

    def row_dims(self, out_ndim: int) -> int:
        return 1

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        return None

    def _normal(self, x: Tensor) -> Tensor:
        return self._replace(mean=None, var=None).forward(_wide(x), None, None)

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return self._normal(x) if self.fresh and self.kind == "batch" else x, grad

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        grad, others = _wide(grad), [0, *range(2, grad.ndim)]
        if not needs[0]:
            return None, grad.sum(others)
        if self.fresh:
            normal = x if self.kind == "batch" else self._normal(x)
            return (normal * grad).sum(others), grad.sum(others) if needs[1] else None
        assert self.mean is not None and self.var is not None
        mean, var = self.mean.to(grad.dtype), self.var.to(grad.dtype)
        saved = (mean, torch.rsqrt(var + self.eps))  # CUDA wants these even in eval
        _, weight, bias = torch.ops.aten.native_batch_norm_backward(
            grad, x.to(grad.dtype), var, mean, var, *saved, False, self.eps, (False, True, True)
        )
        return weight, bias if needs[1] else None


def _feature(call: Call) -> Layer | None:
    centred, shape = call.name == "layer_norm", call.get(1, "normalized_shape")
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    eps = call.get(4, "eps", 1e-5) if centred else call.get(3, "eps")
    bias = call.get(3, "bias") if centred else None
    return Layer(FeatureNorm(centred, shape, eps), call.input, call.get(2, "weight"), bias)


def _group(call: Call) -> Layer | None:
    kernel = ChannelNorm("group", call.get(4, "eps", 1e-5), call.get(1, "num_groups"))
    return Layer(kernel, call.input, call.get(2, "weight"), call.get(3, "bias"))


def _running(call: Call) -> Layer | None:
    batch = "batch" in call.name
    stats, affine = (1, 3) if call.name.startswith("F.") else (3, 1)
    kernel = ChannelNorm(
        "batch" if batch else "instance",
        call.get(7, "eps", 1e-5),
        0,
        call.get(stats, "running_mean"),
        call.get(stats + 1, "running_var"),
        call.get(5, "training", False) if batch else call.get(5, "use_input_stats", True),
        call.get(6, "momentum", 0.1),
    )
    return Layer(kernel, call.input, call.get(affine, "weight"), call.get(affine + 1, "bias"))


RUNNING = ("F.batch_norm", "batch_norm", "F.instance_norm", "instance_norm")
PARSERS = {
    "layer_norm": _feature,
    "rms_norm": _feature,
    "group_norm": _group,
    **dict.fromkeys(RUNNING, _running),
}
