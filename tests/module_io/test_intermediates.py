"""A module returns a tensor from which it also computed another of its outputs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import Fn, grads, hooked, leaf, same

pytestmark = pytest.mark.usefixtures("float64")

OBSERVERS = {
    "watch": gw.watch,
    "capture": lambda m: gw.capture(m, "**"),
    "rule": lambda m: gw.rewrite(m, "**", inputs=same, outputs=same),
}
HEADS = {
    "one reader": lambda m, f: f.sin() * m.t,
    "three readers": lambda m, f: f * f * m.t + f.cos(),
    "a view": lambda m, f: f[:, 0],
}


def net(head="one reader"):
    def forward(m, x):
        features = m.layer(x).tanh()
        return HEADS[head](m, features), features

    inner = Fn(forward, layer=nn.Linear(3, 3), t=nn.Parameter(torch.tensor(2.0)))
    return nn.Sequential(inner)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("observer", OBSERVERS)
def test_it_keeps_its_place_in_the_graph(observer, head):
    model, x = net(head), torch.randn(2, 3, requires_grad=True)

    def ask():
        out, features = model(x)
        features.retain_grad()
        loss = out.sum() + features.square().sum()
        asked = torch.autograd.grad(loss, [features, x], retain_graph=True)
        features.grad = None
        features.register_hook(lambda grad: grad * 3)
        loss.backward()
        return asked, features.grad, grads(model)

    want = ask()
    with OBSERVERS[observer](model):
        assert_close(ask(), want)


@pytest.mark.parametrize("how", ["backward", "grad", "penalty", "checkpoint", "routed"])
@pytest.mark.parametrize("used", [True, False])
@pytest.mark.parametrize("head", HEADS)
def test_a_rule_still_sees_each_path_once(head, used, how):
    model, x = net(head), torch.randn(2, 3, requires_grad=True)
    weight = model[0].layer.weight

    def rule(grad):
        return grad.sin() + 1

    def gradient(forward):
        out, features = forward(x)
        loss = out.square().sum() + (features.square().sum() if used else 0)
        if how == "penalty":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if how == "grad":
            return torch.autograd.grad(loss, weight)
        loss.backward()
        return grads(model)

    want = gradient(lambda x: [hooked(hooked(t, rule), rule) for t in model(x)])
    with gw.rewrite(model, ["", "0"], outputs=rule):
        if how == "routed":
            with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": [1, 1]}):
                assert_close(gradient(model), want)
        elif how == "checkpoint":
            assert_close(gradient(lambda x: checkpoint(model, x, use_reentrant=False)), want)
        else:
            assert_close(gradient(model), want)


def test_a_rule_gets_a_small_gradient_exactly_beside_a_large_one():
    module, x, seen = Fn(lambda x: ((y := x * 1) * 1e30, y)), leaf(1), []
    with gw.rewrite(module, outputs=lambda grad: seen.append(grad.item()) or grad):
        sum(module(x)).backward()
    assert seen == [1, 1]


@pytest.mark.parametrize("observer", ["watch", "capture"])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_returned_input_keeps_its_place_too(observer, is_leaf):
    module, x = Fn(lambda m, x: (x * m.t, x), t=nn.Parameter(torch.tensor(2.0))), leaf(1)
    with OBSERVERS[observer](module):
        out, returned = module(x if is_leaf else x * 1)
    assert torch.autograd.grad(out + returned, returned) == (3,)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_capture_has_the_gradient_of_a_returned_attention_map(frozen):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, attn_implementation="eager")
    model, ids = GPT2LMHeadModel(config).eval(), torch.arange(4)[None]
    plain = model(ids, labels=ids, output_attentions=True)
    (want,) = torch.autograd.grad(plain.loss, plain.attentions)
    with gw.capture(model.requires_grad_(not frozen), "**.attn") as seen:
        loss = model(ids, labels=ids).loss
    record = seen["transformer.h.0.attn"]
    assert_close(torch.autograd.grad(loss, record.output[1])[0], want)
    assert_close(record.grad_output[1], want)


def test_its_record_outlasts_a_later_change():
    module = Fn(lambda x: ((y := x * 1) + 1, y))
    with gw.capture(module) as seen:
        module(leaf(1))[1].mul_(5)
    assert seen[""].output[1] == 1


def test_a_change_that_would_bypass_its_rule_is_refused():
    module = Fn(lambda x: ((y := (x * 1)[:]) + 1, y))
    with gw.rewrite(module, outputs=gw.rules.scale(2)):
        loss = module(leaf(1))[1].mul_(5)
    with pytest.raises(gw.GradwireError, match="out of place"):
        loss.backward()
