"""A hold that begins and ends between a backward and its step."""

import pytest
import torch
from torch import nn

import gradwire as gw


@pytest.fixture
def layer():
    layer = nn.Linear(2, 3, bias=False)
    layer(torch.ones(2)).sum().backward()
    return layer


def rows(layer):
    return layer.weight.grad[:, 0].tolist()


@pytest.mark.parametrize("hold", [gw.freeze, gw.ablate])
@pytest.mark.parametrize(
    ("region", "after"), [("", [1, 1, 1]), (gw.out_features("", 0), [1, 2, 2])]
)
def test_the_earlier_gradient_comes_back(layer, hold, region, after):
    with hold(layer, region):
        assert rows(layer)[0] == 0
        layer(torch.ones(2)).sum().backward()
    assert rows(layer) == after


def test_overlapping_holds_released_out_of_order(layer):
    first, second = (gw.freeze(layer, gw.out_features("", n)) for n in ([0, 1], [1, 2]))
    first.remove()
    assert rows(layer) == [1, 0, 0]
    second.remove()
    assert rows(layer) == [1, 1, 1]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_cleared_gradient_stays_cleared(layer, set_to_none):
    with gw.freeze(layer, gw.out_features("", 0)):
        layer.zero_grad(set_to_none)
        layer(torch.ones(2)).sum().backward()
    assert rows(layer) == [0, 1, 1]


def test_a_step_uses_it_up(layer):
    with gw.freeze(layer, gw.out_features("", 0)):
        torch.optim.SGD(layer.parameters()).step()
    assert rows(layer) == [0, 1, 1]


def test_scalars_and_sparse_gradients():
    model = nn.Embedding(3, 2, sparse=True)
    model.gain = nn.Parameter(torch.tensor(2.0))
    (model(torch.tensor([0, 2])) * model.gain).sum().backward()
    before = [p.grad.to_dense().clone() for p in model.parameters()]
    with gw.freeze(model, ["gain", gw.entries("weight", torch.eye(3, 2).bool())]):
        assert model.gain.grad == 0
    torch.testing.assert_close([p.grad.to_dense() for p in model.parameters()], before)
