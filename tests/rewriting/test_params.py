"""The `params` side reaches every use of a parameter."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.module_io.helpers import Fn, grads, same


def test_params_rule_sees_one_calls_sum_over_children_and_tied_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    xs, want = [torch.randn(4, 3), torch.randn(4, 3)], []
    for x in xs:
        model(x).square().sum().backward()
        want.append({name: g.clamp(-0.5, 0.5) for name, g in grads(model).items()})
    with gw.rewrite(model, params=gw.rules.clamp(-0.5, 0.5)):
        sum(model(x).square().sum() for x in xs).backward()
    assert_close(grads(model), {name: want[0][name] + want[1][name] for name in want[0]})


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.slope = w.exp()
        return ctx.slope.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def constrained(m, x):
    m.w.data = m.w.data.clamp(max=1)
    return x * m.w


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fn(lambda m, x: x * Exp.apply(m.w), w=nn.Parameter(torch.randn(3))),
        lambda: Fn(lambda m, x: x * sum(m.parameters()), w=nn.Parameter(torch.randn(3))),
        lambda: Fn(constrained, w=nn.Parameter(torch.full((3,), 4.0))),
        lambda: Fn(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(3, 2, 2)),
        lambda: Fn(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(3, 1)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    ],
    ids=["custom function", "parameters()", "sets data", "lstm", "attention", "weight norm"],
)
def test_params_rule_reaches_every_use(make):
    model, x = make(), torch.randn(2, 3)
    twin = copy.deepcopy(model)
    twin(x).square().sum().backward()
    before = list(model.parameters())
    with gw.rewrite(model, params=gw.rules.scale(3)):
        model(x).square().sum().backward()
    assert_close(grads(model), {name: 3 * g for name, g in grads(twin).items()})
    assert_close(model.state_dict(), twin.state_dict())
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("side", ["params", "outputs_for_params"])
def test_a_parameter_used_out_of_reach_is_refused(side):
    w = nn.Parameter(torch.ones(3))
    for module in (Fn(lambda m, x: x * w, w=w), nn.utils.weight_norm(nn.PReLU(3))):
        with gw.rewrite(module, **{side: same}), pytest.raises(gw.GradwireError, match="param"):
            module(torch.ones(1, 3))


def test_threads_share_a_model():
    meet, local = threading.Barrier(2, timeout=30), threading.local()

    def forward(m, x):
        meet.wait()
        y = x * m.w
        meet.wait()
        return y

    model, found = Fn(forward, w=nn.Parameter(torch.ones(()))), {}

    def work(factor):
        local.factor = factor
        found[factor] = torch.autograd.grad(model(torch.ones(())), model_w)[0].item()

    model_w = model.w
    with gw.rewrite(model, params=gw.at_forward(lambda site: gw.rules.scale(local.factor))):
        threads = [threading.Thread(target=work, args=(factor,)) for factor in (2, 5)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert found == {2: 2, 5: 5}


def test_a_parameter_that_is_first_read_under_vmap():
    model = Fn(lambda m, x: torch.vmap(lambda row: row * m.w)(x), w=nn.Parameter(torch.ones(2)))
    with gw.rewrite(model, params=gw.rules.scale(2)):
        model(torch.ones(3, 2)).sum().backward()
    assert model.w.grad.tolist() == [6, 6]
