"""`gw.op`: rules and captures on the ops inside a forward."""

import copy
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import Fn, grads, hooked, leaf, line, same
from tests.support import DEVICE

RELUS = {
    "function": F.relu,
    "torch": torch.relu,
    "method": lambda h: h.relu(),
    "flag": lambda h: F.relu(h, inplace=True),
    "result unused": lambda h: (h.relu_(), h)[1],
    "on a view": lambda h: (torch.relu_(h[:]), h)[1],
    "module": nn.ReLU(inplace=True),
}


@pytest.mark.parametrize("relu", RELUS)
def test_guided_backpropagation_through_any_spelling(relu):
    model = nn.Sequential(nn.Linear(4, 8), Fn(RELUS[relu]), nn.Linear(8, 1))
    x = torch.randn(5, 4, requires_grad=True)
    plain = model(x)
    with gw.rewrite(model, gw.op(torch.relu), inputs=gw.rules.clamp(min=0)):
        output = model(x)
    output.sum().backward()
    assert torch.equal(output, plain)
    assert_close(x.grad, (model[2].weight.clamp(min=0) * (model[0](x) > 0)) @ model[0].weight)


class Block(nn.Module):
    def __init__(self, in_place=False, reentrant=None):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.in_place, self.reentrant, self.edge = in_place, reentrant, lambda h: h

    def branch(self, x):
        h = self.second(x.sin())
        if not self.in_place:
            return self.edge(h + x).tanh()
        h += x
        return self.edge(h).tanh()

    def forward(self, x):
        x = x + self.first(x)
        if self.reentrant is None:
            return self.branch(x) + x
        return checkpoint(self.branch, x, use_reentrant=self.reentrant) + x


def stream_by_hand(model, x, rule):
    """Run with `rule` after the block's second addition, and keep that tensor's gradient."""
    twin, kept = copy.deepcopy(model), []
    # A reentrant checkpoint stays, since it changes the order of sums, which shows in bfloat16.
    twin[1].reentrant = twin[1].reentrant or None

    def edge(h):
        if h.requires_grad:
            kept.append(h := hooked(h, rule).clone())
            h.retain_grad()
        return h

    twin[1].edge = edge
    return twin, twin(x), kept


@pytest.mark.parametrize("beside", ["nothing", "autocast", "routing", "routing first", "others"])
@pytest.mark.parametrize("around", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_residual_stream_after_the_second_addition(in_place, reentrant, around, beside):
    model, x = nn.Sequential(nn.Linear(3, 3), Block(in_place, reentrant)), torch.randn(4, 3)
    routed, weights = "routing" in beside, torch.tensor([1.0, 0.0, 2.0, 1.0])
    precision = torch.autocast(DEVICE, enabled=beside == "autocast")
    with precision:
        twin, want, streams = stream_by_hand(model, x, lambda grad: grad * 3)
    want.float().sum().backward(retain_graph=True)
    (stream,) = streams
    stream_grad = stream.grad.clone()
    if routed:
        grads(twin)
        (want.sum(1) * weights).sum().backward()

    where = gw.op(torch.add, "1", call=1)
    with ExitStack() as stack:
        if beside == "routing first":
            router = stack.enter_context(gw.route(model, {"all": gw.REST}))
        stack.enter_context(gw.rewrite(model, where, outputs=gw.rules.scale(3)))
        seen = stack.enter_context(gw.capture(model, where))
        if beside == "routing":
            router = stack.enter_context(gw.route(model, {"all": gw.REST}))
        if beside == "others":  # whose own ops must not count
            adds = gw.at_forward(lambda site: (site.value + 1, same)[1])
            stack.enter_context(gw.rewrite(model, nn.Linear, outputs=adds))
            stack.enter_context(gw.watch(model))
        with router.batch({"all": weights}) if routed else nullcontext(), precision:
            output = (
                checkpoint(model, x, use_reentrant=False) if around and not reentrant else model(x)
            )
        if not routed:
            stack.close()
        output.float().sum().backward()
    assert torch.equal(output, want) and list(seen) == ["1:add"]
    assert_close((seen["1:add"].output, seen["1:add"].grad_output), (stream, stream_grad))
    assert_close(grads(model), grads(twin))


@pytest.mark.parametrize("way", ["op", "site.call"])
def test_a_mask_on_the_second_call_of_a_shared_relu_in_every_step(way):
    block = pytest.importorskip("torchvision.models").resnet.BasicBlock(2, 2)
    keep, twin = torch.rand(2, 4, 4) > 0.5, copy.deepcopy(block)
    mask = gw.rules.mask(keep)
    if way == "op":
        gw.rewrite(block, gw.op(F.relu, call=1), outputs=mask)
    else:
        gw.rewrite(block, "relu", outputs=gw.at_forward(lambda s: mask if s.call == 1 else None))
    for x in torch.randn(3, 2, 2, 4, 4):
        block(x).sum().backward()
        (twin(x) * keep).sum().backward()
        assert_close(grads(block), grads(twin))


@pytest.mark.parametrize("reentrant", [False, True])
def test_site_call_counts_within_one_call_of_the_model(reentrant):
    inner, sites = Fn(lambda x: x.sin().sin()), []
    model = Fn(lambda m, x: m.f(checkpoint(m.f, x, use_reentrant=reentrant)), f=inner)
    rule = gw.at_forward(lambda site: sites.append((site.name, site.call)))
    with gw.rewrite(model, ["f", gw.op(torch.sin, "f", call=1)], outputs=rule):
        for _ in range(2):
            model(leaf(1)).backward()
        assert sites == [("f:sin", 1), ("f", 0), ("f:sin", 3), ("f", 1)] * 2
        with pytest.raises(gw.RuleError, match="outside such a call"):
            inner(leaf(1))


def test_nested_modules_share_one_rule_and_each_has_a_record():
    model, x = nn.Sequential(nn.Sequential(nn.Tanh()), nn.Identity()), leaf(0)
    where = gw.op(torch.tanh, "**")
    with gw.rewrite(model, where, inputs=gw.rules.scale(2)), gw.capture(model, where) as seen:
        model(x).backward()
    assert x.grad == 2 and list(seen) == [":tanh", "0:tanh", "0.0:tanh"]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_rules_run_in_the_order_attached(side):
    model, x = nn.Tanh(), leaf(0)
    for rule in (lambda g: g + 1, lambda g: g * 3):
        gw.rewrite(model, gw.op(torch.tanh), **{side: rule})
    model(x).backward()
    assert x.grad == 6


def test_a_captured_write_into_a_frozen_tensor_keeps_the_trained_branch():
    def forward(m, x):
        h = m.frozen(x)
        h.add_(m.trained(x))
        return h

    model = Fn(forward, frozen=line(2).requires_grad_(False), trained=line(3))
    with gw.capture(model, gw.op(torch.add)) as seen:
        model(torch.ones(1)).backward()
    assert model.trained.weight.grad == seen[":add"].grad_input == 1


def test_a_write_into_a_slice():
    def forward(x):
        h = x * 1
        h[1:] += x[:1]
        return h.square().sum()

    model, x = Fn(forward), leaf(2, 3)
    with gw.rewrite(model, gw.op(torch.add), outputs=gw.rules.scale(2)):
        model(x).backward()
    assert x.grad.tolist() == [4 + 20, 20]


def test_a_taps_ops_are_not_the_models():
    model = Fn(lambda x: gw.tap(x, gw.rules.mask(torch.tensor([True]))).clone())
    with gw.capture(model, gw.op(torch.clone)) as seen:
        model(leaf(1))
    assert len(seen.calls(":clone")) == 1


@pytest.mark.parametrize("within", ["", "0"])
def test_an_op_in_a_layer_with_outputs_for_params(within):
    model, x = nn.Sequential(line(2)), leaf(3)
    gw.rewrite(model, "0", outputs_for_params=gw.rules.scale(5))
    gw.rewrite(model, gw.op(F.linear, within), outputs=gw.rules.scale(3))
    model(x).backward()
    assert (x.grad, model[0].weight.grad) == (2 * 3, 3 * 5 * 3)
    with (
        pytest.raises(gw.GradwireError, match="runs twice"),
        gw.route(model, {"all": gw.REST}).batch({"all": [1]}),
    ):
        model(x[None])


@pytest.mark.cpu
def test_only_the_modules_within_run_under_the_mode():
    def is_seen(x):
        found.append(torch.overrides.has_torch_function([x]))
        return x.sin()

    model, found = nn.Sequential(Fn(is_seen), Fn(is_seen), Fn(is_seen)), []
    with gw.capture(model, gw.op(torch.sin, "1")):
        model(leaf(1))
    assert found == [False, True, False]
    assert all("forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize("where", [gw.op(torch.cos), gw.op(torch.tanh, call=1)])
@pytest.mark.parametrize("attach", [gw.capture, lambda *a: gw.rewrite(*a, inputs=same)])
def test_an_op_that_never_ran_warns(attach, where):
    model = nn.Tanh()
    with pytest.warns(gw.GradwireWarning, match="never ran on (cos|tanh) in"), attach(model, where):
        model(leaf(1))


def test_a_result_of_the_wrong_shape_raises():
    model = nn.Tanh()
    with gw.rewrite(model, gw.op(torch.tanh), outputs=torch.sum):
        output = model(leaf(1))
    with pytest.raises(gw.RuleError, match=r"outputs of tanh in the model.*shape \(\)"):
        output.backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda: gw.op("relu"),
        lambda: gw.op(nn.ReLU),
        lambda: gw.op(same),
        lambda: gw.op(F.relu, call=-1),
        lambda: gw.op(F.relu, call=True),
        lambda: gw.capture(line(1), gw.op(F.relu, "nowhere")),
        lambda: gw.rewrite(line(1), gw.op(F.linear), params=same),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(gw.GradwireError):
        call()


def test_a_batch_that_opens_inside_the_module_is_refused():
    def forward(m, x):
        with router.batch({"all": [1]}):
            return m.layer(x).tanh()

    model = Fn(forward, layer=line(1))
    router = gw.route(model.layer, {"all": gw.REST})
    with pytest.raises(gw.GradwireError, match="Open it outside"), gw.capture(model, gw.op(F.tanh)):
        model(torch.ones(1, 1))


@pytest.mark.slow
def test_under_compile_it_is_right_or_refused():
    model, x = nn.Sequential(nn.Linear(3, 3), Block(True, False)), torch.randn(4, 3)
    twin, want, (stream,) = stream_by_hand(model, x, lambda grad: grad * 3)
    want.sum().backward()
    where = gw.op(torch.add, "1", call=1)
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    with gw.rewrite(model, where, outputs=gw.rules.scale(3)), gw.capture(model, where) as seen:
        compiled(x).sum().backward()
        assert_close((seen["1:add"].grad_output, grads(model)), (stream.grad, grads(twin)))
        torch.compiler.reset()
        with pytest.raises(Exception, match="needs fullgraph=False"):
            torch.compile(model, backend="eager", fullgraph=True)(x)
        model[1].first = torch.compile(model[1].first, backend="eager")
        with pytest.raises(Exception, match="compiled on its own"):
            model(x)
    layer, rule = line(1), gw.at_forward(lambda site: same if site.call else None)
    with pytest.raises(Exception, match="call counts within"), gw.rewrite(layer, outputs=rule):
        torch.compile(layer, backend="eager")(leaf(1))
