"""Plain autograd's figures, and small helpers."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from torch import nn

import gradwire as gw


def mlp(depth=3, width=32, activation=nn.Tanh):
    pairs = [(nn.Linear(width, width), activation()) for _ in range(depth)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair), nn.Linear(width, 4))


def squared(x):
    return lambda model: model(x).float().square().mean()


def train(model, loss, steps=1, lr=1e-3, kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()


def report_of(model, loss, steps=1, lr=1e-3, kind=torch.optim.SGD, **options):
    with gw.watch(model, **options) as watcher:
        train(model, loss, steps, lr, kind)
    return watcher.report()


def found(report):
    return [(finding.kind, finding.where) for finding in report.findings]


def plain_gradients(model, loss):
    """Each module's gradients by side, from a copy whose edges are clones with `retain_grad`."""
    model, edges = copy.deepcopy(model), defaultdict(list)

    def kept(value, key):
        if isinstance(value, tuple):
            return tuple(kept(item, key) for item in value)
        if isinstance(value, torch.Tensor) and value.requires_grad:
            value = value.clone()
            value.retain_grad()
            edges[key].append(value)
            return value.clone()  # for in-place ops to change
        return value

    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_pre_hook(lambda _, a, n=name: kept(a, (n, "grad_input")))
            module.register_forward_hook(lambda _, a, y, n=name: kept(y, (n, "grad_output")))
    model.zero_grad()
    loss(model).backward()
    for name, module in model.named_modules():
        if not list(module.children()):
            edges[name, "param_grad"] = list(module.parameters())
    grads = {key: [t.grad for t in ts if t.grad is not None] for key, ts in edges.items()}
    return {key: value for key, value in grads.items() if value}


def assert_stats(stats, grads, rel=1e-4, zeros=True):
    flat = torch.cat([(g.to_dense() if g.is_sparse else g).flatten().double() for g in grads])
    assert type(stats.norm) is float
    assert stats.count == flat.numel()
    assert stats.norm == pytest.approx(flat.norm().item(), rel=rel, abs=0)
    assert stats.rms == pytest.approx(flat.norm().item() / math.sqrt(len(flat)), rel=rel, abs=0)
    assert stats.max == pytest.approx(flat.abs().max().item(), rel=rel, abs=0)
    assert stats.non_finite == 0
    if zeros:
        assert stats.zero_share == pytest.approx((flat == 0).double().mean().item(), abs=1e-3)


def assert_figures(report, expected, rel=1e-4, zeros=True):
    assert expected
    for (name, side), grads in expected.items():
        stats = getattr(report.layers[name], side)
        assert stats is not None, (name, side)
        assert_stats(stats, grads, rel, zeros)
    for name in {name for name, _ in expected}:
        for side in ("grad_output", "grad_input", "param_grad"):
            if (name, side) not in expected:
                assert getattr(report.layers[name], side) is None, (name, side)


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    return GPT2LMHeadModel(GPT2Config(**sizes | options, **drops, bos_token_id=0, eos_token_id=0))


def next_token(ids):
    return lambda model: model(ids, labels=ids).loss


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Named modules, joined by `wiring(self, x)`."""

    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.wiring(self, x)


def linears(wiring, names="abc", width=32):
    return Net(wiring, **{name: nn.Linear(width, width) for name in names})
