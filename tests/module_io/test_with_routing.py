"""Rules, captures and routing on one model, against one plain backward for each region."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.module_io import net
from tests.module_io.helpers import SIDES, Fn, grads, same
from tests.routing.reference import compiled_routing

MINE = torch.tensor([True, False, True, False])
WEIGHTS = {"a": MINE, "b": ~MINE}


class Net(net.Net):
    def __init__(self, reentrant=None):
        super().__init__(reentrant)
        self.positions = nn.Embedding(4, 4)

    def embed(self, x):
        return self.first(x) + self.positions(torch.arange(4))


def region_by_region(model, run):
    found = {}
    for mine, rows in ((True, MINE), (False, ~MINE)):
        run()[rows].square().sum().backward()
        found |= {n: g for n, g in grads(model).items() if n.startswith("block") == mine}
    return found


def attach(model, order, side):
    actions = {
        "route": lambda: gw.route(model, {"a": "block", "b": gw.REST}),
        "rule": lambda: gw.rewrite(model, "block.0", **{side: gw.rules.clamp(-0.1, 0.1)}),
        "capture": lambda: gw.capture(model, ["block.0", "positions"]),
    }
    handles = {name: actions[name]() for name in order}
    return handles["route"], handles["capture"]


def check(side, order=("route", "rule", "capture"), reentrant=None, wrap=lambda model: model):
    model, x = Net(reentrant), torch.randn(4, 4, 3)
    twin = copy.deepcopy(model)
    want = region_by_region(twin, lambda: twin.by_hand(x, side, lambda g: g.clamp(-0.1, 0.1)))
    arrived = []
    twin.by_hand(x, "outputs", lambda g: arrived.append(g) or g).square().sum().backward()
    router, seen = attach(model, order, side)
    with router.batch(WEIGHTS):
        loss = wrap(model)(x).square().sum()
    loss.backward()
    assert_close(grads(model), want)
    assert_close(seen["block.0"].grad_output, arrived[0])


@pytest.mark.parametrize("order", list(itertools.permutations(["route", "rule", "capture"])))
@pytest.mark.parametrize("side", SIDES)
def test_any_order_of_attaching(side, order):
    check(side, order)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("side", SIDES)
def test_under_checkpointing(side, reentrant):
    check(side, reentrant=reentrant)


@pytest.mark.slow
@compiled_routing
@pytest.mark.parametrize("side", SIDES)
def test_compiled(side):
    torch.compiler.reset()
    check(side, wrap=lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))


def test_a_loss_on_a_captured_output_is_routed_or_refused():
    model, x = Net(), torch.randn(4, 4, 3)

    def with_extra_loss():
        return model(x).sum(-1) + model.block[0](model.first(x) + model.positions.weight).sum(-1)

    want = region_by_region(model, with_extra_loss)
    router = gw.route(model, {"a": "block", "b": gw.REST})
    with gw.capture(model, ["block.0", "positions"]) as seen, router.batch(WEIGHTS):
        loss = (model(x).sum(-1) + seen["block.0"].output.sum(-1)).square().sum()
    loss.backward(retain_graph=True)
    assert_close(grads(model), want)
    with pytest.raises(gw.RoutingError, match=r"'positions'.*no example.*unrouted"):
        (loss + seen["positions"].output.sum()).backward()


def test_a_layer_that_keeps_a_result_is_not_run_twice():
    def forward(m, x):
        m.penalty = x * m.w
        return m.penalty + 1

    model = Fn(forward, w=nn.Parameter(torch.ones(1)), penalty=None)
    router = gw.route(model, {"a": gw.REST})
    gw.rewrite(model, outputs_for_params=same)
    with pytest.raises(gw.GradwireError, match="as an attribute"), router.batch({"a": MINE}):
        model(torch.ones(4, 1))


def test_identity_rules_and_hooks_everywhere():
    model, x = Net(), torch.randn(4, 4, 3)
    want = region_by_region(model, lambda: model(x))
    router = gw.route(model, {"a": "block", "b": gw.REST})
    gw.rewrite(model, "**", inputs=same, outputs=same, params=same)
    gw.rewrite(model, [nn.Linear, nn.Embedding], outputs_for_params=same)
    gw.capture(model, "**")
    for module in model.modules():
        gw.register_full_backward_hook(module, lambda *_: None)
    with router.batch(WEIGHTS):
        model(x).square().sum().backward()
    assert_close(grads(model), want)


@pytest.mark.parametrize("side", ["outputs", "params", "outputs_for_params"])
def test_a_rule_on_a_layer_that_sees_no_example(side):
    model, x = Net(), torch.randn(4, 4, 3)
    want = region_by_region(model, lambda: model(x))
    want["positions.weight"] *= 3
    router = gw.route(model, {"a": "block", "b": gw.REST})
    with gw.rewrite(model, "positions", **{side: gw.rules.scale(3)}), router.batch(WEIGHTS):
        model(x).square().sum().backward()
    assert_close(grads(model), want)


@pytest.mark.parametrize("side", ["params", "outputs_for_params"])
def test_silence_reaches_a_ruled_layer(side):
    model, x = Net(), torch.randn(4, 4, 3)
    silenced = copy.deepcopy(model)
    for parameter in silenced.block.parameters():
        nn.init.zeros_(parameter)
    want = torch.where(MINE[:, None, None], model(x), silenced(x))
    router = gw.route(model, {"a": "block", "b": gw.REST})
    with gw.rewrite(model, "block.0", **{side: same}), router.batch(WEIGHTS, silence={"a": ~MINE}):
        assert_close(model(x), want)


@pytest.mark.parametrize("side", ["params", "outputs_for_params"])
def test_a_recurrent_layer_with_dropout(side):
    rnn = nn.LSTM(3, 3, 2, batch_first=True, dropout=0.5)
    model = Fn(lambda m, x: m.last(m.block(x)[0]), block=rnn, last=nn.Linear(3, 2))
    x = torch.randn(4, 5, 3)

    def run():
        torch.manual_seed(1)
        return model(x)

    want = {n: g * (3 if "block" in n else 1) for n, g in region_by_region(model, run).items()}
    router = gw.route(model, {"a": "block", "b": gw.REST})
    with gw.rewrite(model, "block", **{side: gw.rules.scale(3)}), router.batch(WEIGHTS):
        run().square().sum().backward()
    assert_close(grads(model), want)
