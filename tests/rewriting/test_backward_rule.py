"""`rewrite(backward=)` and `straight_through`."""

import gc
import weakref
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import Fn, grads, leaf, line
from tests.support import DEVICE


@pytest.mark.parametrize("where", ["0", gw.op(F.relu)])
def test_sees_both_sides_between_the_other_rules(where):
    model, x, calls = nn.Sequential(nn.ReLU(inplace=True)), leaf(2, -1), []

    def rule(call):
        calls.append(call)
        return call.grad_output + call.input

    sides = {"outputs": gw.rules.scale(3), "inputs": gw.rules.scale(10)}
    with (
        gw.rewrite(model, where, backward=rule, **sides),
        gw.rewrite(model, where, backward=lambda call: call.grad_input + 1),
    ):
        (model(x * 1) * 2).sum().backward()
    (call,) = calls
    found = call.input, call.args[0], call.output, call.grad_output, call.grad_input
    assert [t.tolist() for t in found] == [[2, -1], [2, -1], [2, 0], [6, 6], [6, 0]]
    assert x.grad.tolist() == [90, 60]


@pytest.mark.parametrize(
    "rule, want",
    [
        (lambda call: call.grad_output, (1, 4)),
        (lambda call: call.grad_args, (6, 4)),
        (lambda call: (call.output, None), (12, None)),
    ],
)
def test_returns_the_first_gradient_or_one_for_each_tensor(rule, want):
    module, a, b = Fn(lambda a, n, b: a * n * b), leaf(2), leaf(3)
    with gw.rewrite(module, backward=rule):
        module(a, 2, b).backward()
    assert (a.grad, b.grad) == want


def test_gradients_for_a_repeated_tensor_add_up():
    module, x = Fn(lambda x: x * x), leaf(3)
    with gw.rewrite(module, gw.op(torch.mul), backward=lambda call: (call.output, call.input)):
        module(x).backward()
    assert x.grad == 12


@pytest.mark.parametrize(
    "rule, says",
    [
        (lambda call: None, "returned None"),
        (lambda call: call.grad_input.sum(), r"shape \(\)"),
        (lambda call: (call.input,) * 2, "2 gradients for 1"),
        (lambda call: (1,), "returned 1"),
        (lambda call: call.nothing, "AttributeError"),
    ],
)
def test_a_bad_result_raises(rule, says):
    layer = line(1)
    with pytest.raises(gw.RuleError, match=says), gw.rewrite(layer, backward=rule):
        layer(leaf(1)).backward()


@pytest.mark.parametrize("rule", [0.5, gw.rules.scale(2), [abs], gw.at_forward(abs)])
def test_only_a_function_of_the_call_is_taken(rule):
    with pytest.raises(gw.RuleError, match="one function"):
        gw.rewrite(line(1), backward=rule)


@pytest.mark.parametrize("factor", [1, torch.inf])
def test_a_scaler_is_undone_and_still_sees_an_overflow(factor):
    layer, x, scaler = line(2), leaf(1), torch.amp.GradScaler(DEVICE, init_scale=8.0)
    with gw.rewrite(layer, backward=lambda call: call.grad_input.clamp(max=3), scaler=scaler):
        scaler.scale(layer(x) * factor).backward()
    assert x.grad == 16 if factor == 1 else not x.grad.isfinite()


def test_its_values_go_with_the_backward():
    layer, held = line(2), []
    gc.disable()
    try:
        with gw.rewrite(layer, backward=lambda c: held.append(weakref.ref(c.output)) or c.input):
            loss = layer(leaf(1))
        loss.backward()
        assert held[0]() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_relevance_is_conserved_through_a_gpt2_without_biases(float64):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)).eval()
    for name, parameter in model.named_parameters():
        nn.init.zeros_(parameter) if name.endswith("bias") else nn.init.normal_(parameter)

    def constant_spread(call):
        spread = (call.input.var(-1, correction=0, keepdim=True) + call.module.eps).sqrt()
        grad = call.grad_output * call.module.weight / spread
        return grad - grad.mean(-1, keepdim=True)

    gw.rewrite(model, nn.LayerNorm, backward=constant_spread)
    gw.rewrite(model, "**.act", backward=lambda call: call.grad_output * call.output / call.input)
    gw.rewrite(model, gw.op(F.softmax), inputs=gw.rules.block())
    with gw.capture(model, "transformer.drop") as seen:
        logit = model(torch.tensor([[1, 5, 2, 7]])).logits[0, -1, 3]
    logit.backward()
    embedded = seen["transformer.drop"]
    assert_close((embedded.output * embedded.grad_output).sum(), logit)


QUANTIZERS = {
    "round": (lambda h: h.round(), "1"),
    "cast": (lambda h: (h * 4).to(torch.int8).float() / 4, "1"),
    "no derivative": (lambda h: h // 0.25, "1"),
    "op": (lambda h: h.round(), gw.op(torch.round)),
    "op in place": (lambda h: (h.round_(), h)[1], gw.op(torch.round)),
}


@pytest.mark.parametrize(
    "beside",
    [
        *("nothing", "reentrant", "checkpoint", "autocast", "routing"),
        pytest.param("compile", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("way", ["straight_through", "backward"])
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_straight_through_estimator(quantizer, way, beside):
    quantize, where = QUANTIZERS[quantizer]
    if (quantizer, way) == ("no derivative", "backward"):
        quantize = lambda h: h.detach() // 0.25  # noqa: E731  autograd's own gradient must exist
    model = nn.Sequential(nn.Linear(3, 3), Fn(quantize), nn.Linear(3, 2))
    x, weights = torch.randn(4, 3, requires_grad=True), torch.tensor([1.0, 0.0, 2.0, 1.0])
    precision = torch.autocast(DEVICE, enabled=beside == "autocast")
    with precision:
        h = model[0](x)
        want = model[2](quantize(h.detach().clone()) + (h - h.detach()))
    (want.float().square().sum(1) * (weights if beside == "routing" else 1)).sum().backward()
    want_grads, run = grads(model), model
    with ExitStack() as stack:
        if way == "backward":
            stack.enter_context(gw.rewrite(model, where, backward=lambda call: call.grad_output))
        else:
            stack.enter_context(gw.straight_through(model, where))
        if beside == "routing":
            router = stack.enter_context(gw.route(model, {"all": gw.REST}))
            stack.enter_context(router.batch({"all": weights}))
        if beside == "compile":
            torch.compiler.reset()
            whole = way == "straight_through" and where == "1"
            run = torch.compile(model, backend="aot_eager", fullgraph=whole)
        with precision:
            if beside in ("reentrant", "checkpoint"):
                output = checkpoint(model, x, use_reentrant=beside == "reentrant")
            else:
                output = run(x)
    output.float().square().sum().backward()
    assert torch.equal(output, want)
    assert_close(grads(model), want_grads)


def test_straight_through_under_torch_func():
    module, x = Fn(torch.round), torch.tensor([1.2, 2.7])
    with gw.straight_through(module, ""):
        assert torch.vmap(torch.func.grad(lambda x: module(x) ** 2))(x).tolist() == [2, 6]
        assert_close(torch.func.jvp(module, (x,), (x,)), (x.round(), x))


def test_straight_through_keeps_a_side_loss_and_gives_a_codebook_nothing():
    def quantize(m, x):
        nearest = m.codes[(x[:, None] - m.codes).abs().argmin(1)]
        m.commitment = (x - nearest.detach()).square().sum()
        return nearest

    module, x = Fn(quantize, codes=nn.Parameter(torch.tensor([0.0, 4.0]))), leaf(1, 3)
    with gw.straight_through(module, ""):
        output = module(x)
    (5 * output.sum() + module.commitment).backward()
    assert (output.tolist(), x.grad.tolist(), module.codes.grad) == ([0, 4], [7, 3], None)


@pytest.mark.parametrize("routed", [False, True])
def test_straight_through_on_a_weight(routed):
    model = Fn(
        lambda m, x: F.linear(x, (m.weight * 4).round()), weight=nn.Parameter(torch.randn(2, 3))
    )
    x, weights = torch.randn(4, 3), torch.tensor([1.0, 0.0, 2.0, 1.0]) ** routed
    regions = {"first": gw.entries("weight", torch.arange(6).view(2, 3) < 3), "rest": gw.REST}
    batch = (
        gw.route(model, regions).batch({"first": weights, "rest": 1}) if routed else nullcontext()
    )
    with gw.straight_through(model, gw.op(torch.round)), batch:
        model(x).sum().backward()
    assert_close(model.weight.grad, 4 * torch.stack([weights @ x, x.sum(0)]))


def test_a_backward_rule_on_a_routed_weight_is_refused():
    model = Fn(lambda m, x: x * m.weight.round(), weight=nn.Parameter(torch.ones(1)))
    with (
        pytest.raises(gw.GradwireError, match="routed parameters alone"),
        gw.rewrite(model, gw.op(torch.round), backward=lambda call: call.grad_output),
        gw.route(model, {"all": gw.REST}).batch({"all": [1, 0]}),
    ):
        model(torch.ones(2, 1))


@pytest.mark.parametrize("function", [torch.sum, lambda x: x.long(), lambda x: (x,)])
def test_straight_through_needs_a_floating_output_of_the_inputs_shape(function):
    module = Fn(function)
    with pytest.raises(gw.RuleError, match="input's shape"), gw.straight_through(module, ""):
        module(leaf(1, 2))
