"""A small model, regions of each form, and the same holds written by hand."""

import gc
import sys

import pytest
import torch
from torch import nn

import gradwire as gw

HOLDS = pytest.mark.parametrize("hold", [gw.freeze, gw.prune, gw.ablate])
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def mlp(seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 3, bias))


def masks(bias=True):
    """Scattered entries, columns, rows and a whole parameter of `mlp`."""
    weights = {
        "0.weight": torch.arange(20).view(5, 4) % 3 == 0,
        "2.weight": (torch.arange(5) % 2 == 1).expand(3, 5),
    }
    biases = {"0.bias": torch.arange(5) < 2, "2.bias": torch.ones(3, dtype=torch.bool)}
    return weights | biases if bias else weights


def region(named=None):
    return [gw.entries(name, mask) for name, mask in (named or masks()).items()]


def batch(seed=0, size=8):
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed=0):
    like = next(model.parameters())
    return (model(batch(seed).to(like.dtype)) - 1).square().mean()


def train(model, optimizer, steps=3, start=0):
    for seed in range(start, start + steps):
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.3)


def values(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def same_bits(a, b):
    kind = INTEGERS[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.detach().view(kind), b.detach().view(kind))


def assert_same(model, expected):
    for name, value in values(model).items():
        assert same_bits(value, expected[name]), name


def zeros(model):
    return {name: torch.zeros_like(p) for name, p in model.named_parameters()}


def assert_held(model, expected, named=None):
    for name, mask in (named or masks()).items():
        assert same_bits(model.get_parameter(name)[mask], expected[name][mask]), name


def assert_trains_held(model, expected, optimizer=None, named=None):
    """Held entries get no gradient and stay at `expected`, while the others learn."""
    named, before = named or masks(), values(model)
    model.zero_grad()
    loss_of(model).backward()
    for name, mask in named.items():
        assert not model.get_parameter(name).grad[mask].any(), name
    train(model, optimizer or adamw(model))
    assert_held(model, expected, named)
    for name, mask in named.items():
        assert mask.all() or not same_bits(model.get_parameter(name)[~mask], before[name][~mask])


@torch.no_grad()
def mask_by_hand(model, named=None):
    for name, mask in (named or masks()).items():
        model.get_parameter(name).grad[mask] = 0


@torch.no_grad()
def put_by_hand(model, expected, named=None):
    for name, mask in (named or masks()).items():
        model.get_parameter(name)[mask] = expected[name][mask]


def python_calls(function):
    """Count the calls of Python functions, and the items that generators yield."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    gc.collect()
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count
