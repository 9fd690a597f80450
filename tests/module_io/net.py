"""A small model with a checkpointed in-place block, and its rules written by hand."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.module_io.helpers import hooked


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(3, 4), nn.Linear(4, 2), reentrant
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.ReLU(inplace=True))

    def embed(self, x):
        return self.first(x)

    def forward(self, x):
        h = self.embed(x)
        if self.reentrant is None:
            return self.last(h + self.block(h))
        return self.last(h + checkpoint(self.block, h, use_reentrant=self.reentrant))

    def by_hand(self, x, side, rule):
        """The same, with `rule` on one side of `block.0`."""

        def on(name, tensor):
            return hooked(tensor, rule) if side == name else tensor

        h, layer, linear = self.embed(x), self.block[0], nn.functional.linear
        w, b = on("params", layer.weight), on("params", layer.bias)
        for_params = on("outputs_for_params", linear(h.detach(), w, b))
        y = linear(on("inputs", h), w.detach(), b.detach()) + (for_params - for_params.detach())
        return self.last(h + on("outputs", y).relu())


def clamped(limit):
    return lambda grad: grad.clamp(-limit, limit)


def block_edges(model, x, side=None, rule=None):
    """What a capture of `block.0` holds, with `rule` on one of its sides."""
    h = model.embed(x)
    given = h.clone()
    y = model.block[0](hooked(given, rule) if side == "inputs" else given)
    y = hooked(y, rule).clone() if side == "outputs" else y
    return given, y, *torch.autograd.grad(model.last(h + y.relu()).square().sum(), [given, y])


def fields(record):
    return record.input, record.output, record.grad_input, record.grad_output
