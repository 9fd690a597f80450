import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.edges.nests import find
from tests.edges.helpers import Fn, grads, leaf, line


@gw.at_forward
def inactive_only(site):
    return gw.rules.mask(site.value <= 0)


def test_weights_learn_from_a_masked_gradient_and_inputs_from_the_whole():
    a, b, x = nn.Linear(3, 4), nn.Linear(4, 2), torch.randn(5, 3, requires_grad=True)
    model, g = nn.Sequential(a, nn.ReLU(inplace=True), b), torch.randn(5, 2)
    with gw.rewrite(model, nn.Linear, outputs_for_params=inactive_only):
        model(x).backward(g)
    with torch.no_grad():
        h = a(x)
        g_h = g @ b.weight * (h > 0)
        masked = g * (b(h.relu()) <= 0)
    assert_close(x.grad, g_h @ a.weight)
    assert_close((b.weight.grad, b.bias.grad), (masked.T @ h.relu(), masked.sum(0)))
    assert not a.weight.grad.any()  # a unit is either masked or cut by the ReLU


def conv1d_of_transformers():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 4)


def floats(*shape):
    return lambda: (torch.randn(shape, requires_grad=True),)


LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), floats(2, 5, 4)),
    "no bias, one row": (lambda: nn.Linear(4, 3, bias=False), floats(4)),
    "conv": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), floats(2, 4, 5, 5)),
    "same conv": (lambda: nn.Conv1d(4, 2, 3, padding="same"), floats(2, 4, 5)),
    "circular conv": (lambda: nn.Conv1d(4, 2, 3, 1, 1, padding_mode="circular"), floats(2, 4, 5)),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), floats(2, 4, 5)),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=0), lambda: (torch.tensor([0, 1, 1]),)),
    "layer norm": (lambda: nn.LayerNorm(4), floats(2, 5, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), floats(2, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), floats(2, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(4), floats(6, 4)),
    "lstm": (lambda: nn.LSTM(4, 3, 2, dropout=0.5), floats(5, 2, 4)),
    "attention": (lambda: nn.MultiheadAttention(4, 2, 0.5), lambda: floats(5, 2, 4)() * 3),
    "Conv1D": (conv1d_of_transformers, floats(2, 5, 4)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), floats(2, 4)),
    "own": (
        lambda: Fn(lambda m, x: (x * m.w).sin() * m.w, w=nn.Parameter(torch.randn(4))),
        floats(4),
    ),
}


def by_two_backwards(layer, args):
    outputs = find(layer(*args))[1]
    whole = [y.detach().cos() for y in outputs]
    masked = [g * (y <= 0) for g, y in zip(whole, outputs, strict=True)]
    to_params = torch.autograd.grad(outputs, list(layer.parameters()), masked, retain_graph=True)
    to_input = torch.autograd.grad(outputs, args[0], whole)[0] if args[0].requires_grad else None
    return outputs, to_input, list(to_params)


@pytest.mark.parametrize("kind", LAYERS)
def test_equals_one_backward_for_each_purpose(kind):
    layer, args = LAYERS[kind][0](), LAYERS[kind][1]()
    twin = copy.deepcopy(layer)
    torch.manual_seed(1)
    want = by_two_backwards(twin, args)
    torch.manual_seed(1)
    with gw.rewrite(layer, outputs_for_params=inactive_only):
        outputs = find(layer(*args))[1]
    sum(y.sin().sum() for y in outputs).backward()
    assert_close(outputs, want[0], rtol=0, atol=0)
    assert_close((args[0].grad, list(grads(layer).values())), want[1:])
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("make", [lambda: line(2), lambda: nn.PReLU(init=2)])
def test_comes_after_outputs_and_before_params(make):
    layer, x = make(), leaf(-1)
    rules = {"outputs": lambda g: g + 1, "outputs_for_params": lambda g: g * 3}
    with gw.rewrite(layer, params=lambda g: g - 1, **rules):
        layer(x).backward()
    assert (x.grad, layer.weight.grad) == (4, -7)


def test_a_frozen_weight_beside_a_trained_bias():
    layer = line(2)
    layer.weight.requires_grad_(False)
    with gw.rewrite(layer, outputs_for_params=gw.rules.scale(3)):
        layer(torch.ones(1)).backward()
    assert (layer.weight.grad, layer.bias.grad) == (None, 3)


def test_a_layer_that_works_in_place():
    layer, x = Fn(lambda m, x: x.add_(m.b), b=nn.Parameter(torch.ones(1))), leaf(1)
    with gw.rewrite(layer, outputs_for_params=gw.rules.scale(3)):
        h = x * 2
        layer(h)
    h.backward()
    assert (x.grad, layer.b.grad) == (2, 3)
