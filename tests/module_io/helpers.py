import torch
from torch import nn

from tests.support import gradients

SIDES = ["inputs", "outputs", "params", "outputs_for_params"]


class Fn(nn.Module):
    """A module around a function, whose first argument is the module if it has members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.has_members = function, bool(members)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(*([self] if self.has_members else []), *args, **kwargs)


def line(weight):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, weight)
    nn.init.zeros_(layer.bias)
    return layer


def leaf(*values):
    return torch.tensor(values, dtype=torch.get_default_dtype(), requires_grad=True)


def same(grad):
    return grad


def hooked(tensor, rule):
    """The reference edge: a copy with a tensor hook."""
    if not tensor.requires_grad:
        return tensor
    copy = tensor.clone()
    copy.register_hook(lambda grad: None if grad is None else rule(grad))
    return copy


def grads(model):
    return gradients(model, missing_as_zero=False, clear=True)
