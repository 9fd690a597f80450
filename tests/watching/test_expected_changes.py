"""What the user froze, blocked or routed away is no finding, and hides none."""

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.routing.reference import compiled_routing
from tests.watching.reference import (
    assert_figures,
    assert_stats,
    found,
    linears,
    mlp,
    plain_gradients,
    report_of,
    squared,
    train,
)

DELIBERATE = {
    "requires_grad": lambda m: (m[:3].requires_grad_(False), gw.Handle())[1],
    "freeze": lambda m: gw.freeze(m, ["0", "2"]),
    "prune a layer": lambda m: gw.prune(m, "4"),
    "prune outputs": lambda m: gw.prune(m, gw.out_features("2", slice(0, 30))),
    "ablate inputs": lambda m: gw.ablate(m, gw.in_features("4", slice(0, 30))),
    "block inputs": lambda m: gw.rewrite(m, "4", inputs=gw.rules.block()),
    "block outputs": lambda m: gw.rewrite(m, "3", outputs=gw.rules.block()),
    "block parameters": lambda m: gw.rewrite(m, "2", params=gw.rules.block()),
    "mask": lambda m: gw.rewrite(m, "3", outputs=gw.rules.mask(torch.arange(32) < 2)),
    "shrink": lambda m: gw.rewrite(m, "3", inputs=gw.rules.scale(1e-9)),
}


@pytest.mark.parametrize("where", [None, nn.Linear])
@pytest.mark.parametrize("case", DELIBERATE)
def test_what_the_user_did_on_purpose_is_no_finding(loss, case, where):
    model = mlp(activation=nn.ReLU)
    watcher = gw.watch(model, where)
    with DELIBERATE[case](model):
        train(model, loss, steps=8)
    assert watcher.report().findings == []


def test_a_tap_that_blocks_is_no_finding(loss):
    model = linears(lambda s, x: s.c(gw.tap(s.b(s.a(x)).tanh(), gw.rules.block()) * 2))
    assert report_of(model, loss, steps=20).findings == []


def test_a_rule_elsewhere_hides_no_fault(loss):
    model = mlp(10, activation=nn.Sigmoid)
    gw.rewrite(model, nn.Linear, inputs=gw.rules.clamp(-1, 1))
    assert found(report_of(model, loss)) == [("vanishing", "0")]
    model = mlp(activation=nn.ReLU)
    model[0].bias.data[:28] = -100
    gw.rewrite(model, "6", outputs=gw.rules.clamp(-1, 1))
    gw.freeze(model, "6")
    assert found(report_of(model, loss)) == [("dead_units", "0")]


def batched(router, loss, weights, silence=None):
    def routed(model):
        with router.batch(weights, silence=silence):
            return loss(model)

    return routed


@pytest.mark.parametrize(
    "hold",
    [lambda m: gw.freeze(m, "4"), lambda m: gw.prune(m, gw.out_features("2", 31))],
    ids=["freeze the next layer", "prune one unit"],
)
def test_a_hold_excuses_only_the_units_that_it_zeroes(loss, hold):
    model = mlp(activation=nn.ReLU)
    model[2].bias.data[:28] = -100
    hold(model)
    assert found(report_of(model, loss)) == [("dead_units", "2")]


def test_pruned_inputs_excuse_both_halves_of_a_gated_block(loss):
    model = linears(lambda s, x: s.c(s.a(x).sigmoid() * s.b(x)))
    gw.prune(model, gw.in_features("c", slice(0, 30)))
    report = report_of(model, loss)
    assert report.layers["a"].dead_share == 30 / 32
    assert report.findings == []


def test_routing_changes_the_parameters_figures_alone():
    model, x, some = mlp(), torch.randn(8, 32), torch.arange(8) < 3
    expected = plain_gradients(model, squared(x))
    part = plain_gradients(model, lambda model: model(x[some]).square().sum() / (8 * 4))
    expected["2", "param_grad"] = part["2", "param_grad"]
    router = gw.route(model, {"some": "2", "all": gw.REST})
    report = report_of(model, batched(router, squared(x), {"some": some, "all": 1}))
    assert_figures(report, expected)
    assert_stats(report.layers["2"].param_grad, [p.grad for p in model[2].parameters()])
    assert report.findings == []


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=[compiled_routing, pytest.mark.slow])]
)
def test_a_silenced_layer_is_no_finding(loss, compiled):
    torch.compiler.reset()
    model = mlp(2, activation=nn.ReLU)
    router = gw.route(model, {"off": "2"})
    run = torch.compile(model, backend="aot_eager") if compiled else model
    report = report_of(run, batched(router, loss, {"off": 0}, {"off": True}), steps=2)
    assert report.layers["0"].grad_output_norm == 0
    assert report.findings == []


def test_an_adapter_that_starts_at_zero_may_wait_for_its_examples(loss):
    model = linears(lambda s, x: s.c(x + s.b(s.a(x))))
    nn.init.zeros_(model.b.weight)
    router = gw.route(model, {"adapter": ["a", "b"], "base": gw.REST})
    report = report_of(model, batched(router, loss, {"adapter": 0, "base": 1}), steps=8)
    assert report.layers["a"].grad_output_norm == 0
    assert report.findings == []


def test_a_router_hides_no_fault(loss):
    model = mlp(activation=nn.ReLU)
    model[2].bias.data[:28] = -100
    router = gw.route(model, {"few": gw.out_features("2", [0, 1]), "rest": gw.REST})
    routed = batched(router, loss, {"few": 0, "rest": 1}, {"few": True})
    assert found(report_of(model, routed)) == [("dead_units", "2")]
