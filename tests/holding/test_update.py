import pytest
import torch
from torch import nn

import gradwire as gw
from tests.holding import support as s
from tests.support import DEVICE


def test_a_fixed_sparse_layer():
    model, named = s.mlp(), {"0.weight": torch.rand(5, 4) < 0.7}
    with gw.prune(model, gw.entries("0.weight", named["0.weight"])):
        s.assert_trains_held(model, s.zeros(model), named=named)


def test_a_new_mask_each_step_under_autocast():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Conv2d(3, 2, 2))
    model.to(memory_format=torch.channels_last)
    optimizer, x = s.adamw(model), torch.randn(4, 2, 4, 4)
    hold = gw.prune(model, gw.entries(nn.Conv2d, lambda p: torch.zeros_like(p)))
    for density in (0.5, 0.0, 0.3, 1.0, 0.5):
        named = {f"{i}.weight": torch.rand(model[i].weight.shape) < density for i in (0, 2)}
        hold.update(s.region(named))
        s.assert_held(model, s.zeros(model), named)
        with torch.autocast(DEVICE, torch.bfloat16):
            model(x).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        s.assert_held(model, s.zeros(model), named)
    hold.remove()


@pytest.mark.parametrize("steps", [0, 2], ids=["never stepped under the hold", "stepped"])
@pytest.mark.parametrize("release", ["update", "remove"])
@pytest.mark.parametrize("key", ["momentum_buffer", "exp_avg"])
def test_a_released_entry_starts_from_zero_without_momentum(key, release, steps):
    model = s.mlp()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = s.adamw(model) if key == "exp_avg" else sgd
    s.train(model, optimizer)
    with gw.prune(model, gw.in_features("0", [0, 1])) as hold:
        s.train(model, optimizer, steps)
        momentum = optimizer.state[model[0].weight][key]
        before = momentum.clone()
        hold.update(gw.in_features("0", [2])) if release == "update" else hold.remove()
        assert before.all() and not momentum[:, :2].any()
        assert torch.equal(momentum[:, 2:], before[:, 2:])
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        assert not model[0].weight[:, :2].any()
        s.train(model, optimizer, 1)
        assert model[0].weight[:, :2].all()


def test_dense_gradients_across_accumulation():
    model, reference = s.mlp(), s.mlp()
    s.put_by_hand(reference, s.zeros(reference))
    with gw.prune(model, s.region()) as hold:
        with hold.dense_gradients() as dense:
            for seed in range(2):
                s.loss_of(model, seed).backward()
                s.loss_of(reference, seed).backward()
        assert dense.keys() == s.masks().keys()
        for name, mask in s.masks().items():
            expected = reference.get_parameter(name).grad
            assert torch.equal(dense[name], expected)
            assert torch.equal(model.get_parameter(name).grad, expected.masked_fill(mask, 0))
        s.assert_trains_held(model, s.zeros(model))


def test_dense_gradients_around_a_whole_step_and_beside_another_hold():
    layer, x = nn.Linear(3, 1, bias=False), torch.tensor([1.0, 2.0, 3.0])
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0, momentum=0.9)
    with gw.freeze(layer, gw.in_features("", 0)), gw.prune(layer, gw.in_features("", 1)) as hold:
        with hold.dense_gradients() as dense:
            layer(x).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert dense["weight"].tolist() == [[0, 2, 3]] and layer.weight[0, 1] == 0
        assert optimizer.state[layer.weight]["momentum_buffer"].tolist() == [[0, 0, 3]]


def test_higher_order_and_batched_gradients_are_masked():
    layer, mask = nn.Linear(2, 2, bias=False), torch.eye(2).bool()
    weight = layer.weight
    with gw.freeze(layer, gw.entries("weight", mask)):
        (grad,) = torch.autograd.grad(weight.pow(3).sum(), weight, create_graph=True)
        grad.sum().backward()
        torch.testing.assert_close(weight.grad, 6 * weight * ~mask)
        (rows,) = torch.autograd.grad(
            2 * weight, weight, torch.ones(3, 2, 2), is_grads_batched=True
        )
        assert torch.equal(rows, (2.0 * ~mask).expand(3, 2, 2))
