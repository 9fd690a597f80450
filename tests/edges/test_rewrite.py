import copy
import dataclasses
import gc
import io
import threading
import weakref
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import gradwire as gw
from tests.edges.helpers import Fn, grads, hooked, leaf, line, same

SIDES = ["inputs", "outputs", "params", "outputs_for_params"]


def test_replaces_a_convolutions_input_gradient_f1():
    conv, x = nn.Conv2d(1, 2, 3), torch.randn(1, 1, 5, 5, requires_grad=True)
    with gw.rewrite(conv, inputs=torch.ones_like):
        conv(x).sum().backward()
    assert x.grad.eq(1).all()


def test_a_rule_that_edits_in_place_leaves_other_branches_alone_f5():
    def zero_first(grad):
        grad[0] = 0
        return grad

    a, b = leaf(1, 1), leaf(1, 1)
    ((gw.tap(a, zero_first) + b) * torch.tensor([2.0, 3.0])).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 3], [2, 3])


def test_runs_before_an_in_place_op_on_a_view_e2():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))
    x = torch.randn(2, 4, 3, requires_grad=True)
    (want,) = torch.autograd.grad(model(x).sum(), x)
    with gw.rewrite(model, "0", outputs=gw.rules.scale(3)):
        model(x).sum().backward()
    assert_close(x.grad, 3 * want)


def test_keyword_arguments_count_e3():
    layer, x = line(2), leaf(1)
    with gw.rewrite(layer, inputs=gw.rules.reverse()):
        layer(input=x).backward()
    assert x.grad == -2


@dataclasses.dataclass(frozen=True)
class Box:
    y: torch.Tensor
    note: str = "kept"


Pair = namedtuple("Pair", "y note")


def model_output(y):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=y)


NESTS = {
    "dict": (lambda y: {"y": y}, lambda o: o["y"], ("y",)),
    "list": (lambda y: [None, y], lambda o: o[1], (1,)),
    "user dict": (lambda y: UserDict(y=y), lambda o: o["y"], ("y",)),
    "dataclass": (Box, lambda o: o.y, ("y",)),
    "named tuple": (lambda y: Pair(y, 1), lambda o: o.y, (0,)),
    "dict in tuple": (lambda y: (1, {"y": y}), lambda o: o[1]["y"], (1, "y")),
    "model output": (model_output, lambda o: o.last_hidden_state, ("last_hidden_state",)),
    "packed": (lambda y: pack_padded_sequence(y[None], [1]), lambda o: o.data, (0,)),
    "torch.max": (lambda y: y.max(0), lambda o: o.values, (0,)),
}


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("nest", NESTS)
def test_nested_tensors_count_e4(nest, side):
    wrap, read, key = NESTS[nest]
    module, x, keys = Fn(lambda box: wrap(2 * read(box))), leaf(1), []

    @gw.at_forward
    def rule(site):
        keys.append(site.key)
        return gw.rules.reverse()

    with gw.rewrite(module, **{side: rule}):
        output = module(wrap(x * 1))
    read(output).sum().backward()
    assert x.grad == -2
    assert type(output) is type(wrap(x))
    assert keys == [key if side == "outputs" else (0, *key)]


def test_blocks_every_output_of_an_lstm_e5():
    lstm, x = nn.LSTM(2, 3), torch.randn(4, 1, 2, requires_grad=True)
    with gw.rewrite(lstm, outputs=gw.rules.block()):
        lstm(x)[1][0].sum().backward()
    assert not x.grad.any() and not any(p.grad.any() for p in lstm.parameters())


@pytest.mark.parametrize("side", SIDES)
def test_each_call_gets_its_own_rule_call_e6(side):
    layer, seen = nn.Linear(1, 1, bias=False), []
    nn.init.constant_(layer.weight, 2)
    with gw.rewrite(layer, **{side: lambda g: seen.append(g.item()) or g}):
        layer(layer(leaf(3))).backward()
    assert seen == {"inputs": [2, 4], "params": [6, 6]}.get(side, [1, 2])


def test_a_skip_connection_is_not_an_input_gradient_e9():
    layer, x = line(2), leaf(1)
    with gw.rewrite(layer, inputs=gw.rules.block()):
        (layer(x) + 10 * x).backward()
    assert x.grad == 10


def test_one_tensor_passed_three_times_is_one_edge():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4, requires_grad=True)
    plain = attention(x, x, x)[0]
    (want,) = torch.autograd.grad(plain.sum(), x)
    keys = []
    rule = gw.at_forward(lambda site: keys.append(site.key) or gw.rules.clamp(-0.1, 0.1))
    with gw.rewrite(attention, inputs=rule):
        output = attention(x, x, x)[0]
    output.sum().backward()
    assert keys == [(0,)] and torch.equal(output, plain)
    assert_close(x.grad, want.clamp(-0.1, 0.1))


@pytest.mark.parametrize("side", SIDES)
def test_rules_run_in_the_order_given_and_attached(side):
    layer, x = line(1), leaf(1)
    gw.rewrite(layer, **{side: [lambda g: g + 1, gw.rules.scale(2)]})
    gw.rewrite(layer, **{side: lambda g: g**2})
    layer(x).backward()
    assert (x if side == "inputs" else layer.weight).grad == 16


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_rules_run_under_torch_func_e12(side):
    model = nn.Sequential(line(2), nn.ReLU(inplace=True))
    x = torch.tensor([[1.0], [-1.0], [3.0]], requires_grad=True)
    with gw.rewrite(model, ["0", "1"], **{side: gw.rules.scale(3)}):
        each = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        torch.func.vmap(model)(x).sum().backward()
    assert each.flatten().tolist() == x.grad.flatten().tolist() == [18, 0, 18]


def test_params_rules_give_clipped_per_example_gradients_e12():
    layer, x = line(2), torch.tensor([[1.0], [5.0]])

    def loss(params, row):
        return torch.func.functional_call(layer, params, row).sum()

    with gw.rewrite(layer, params=gw.rules.clamp(max=3)):
        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)
    assert each["weight"].flatten().tolist() == [1, 3]


def test_forward_mode_passes_through():
    model = nn.Sequential(line(2), nn.Identity(), nn.ReLU(inplace=True), line(3))
    with gw.rewrite(model, "*", inputs=same, outputs=same, params=same), forward_ad.dual_level():
        output = model(forward_ad.make_dual(leaf(1), torch.ones(1)))
        assert forward_ad.unpack_dual(output).tangent == 6


@pytest.mark.parametrize("side", SIDES)
def test_nothing_outlives_the_backward_without_the_collector_e13(side):
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.ReLU(inplace=True), nn.PReLU())
    held = []

    @gw.at_forward
    def keeps_the_value(site):
        value = site.value
        held.append(weakref.ref(value))
        return lambda grad: grad * (value > 0)

    gc.disable()
    try:
        with gw.rewrite(model, "*", **{side: keeps_the_value}):
            loss = model(torch.randn(2, 4, requires_grad=True)).sum()
            loss.backward()
            assert held and all(ref() is None for ref in held)  # though `loss` is alive
            model(torch.randn(2, 4, requires_grad=True))  # a forward with no backward
            assert all(ref() is None for ref in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("where", ["", "0"])
def test_lazy_modules_work_from_their_first_call_e14(where):
    model = nn.Sequential(nn.LazyLinear(1))
    with gw.rewrite(model, where, params=gw.rules.scale(2), outputs=gw.rules.scale(3)):
        model(torch.ones(2)).backward()
    assert type(model[0]) is nn.Linear and model[0].weight.grad.tolist() == [[6, 6]]


@pytest.mark.parametrize(
    "rule, want",
    [
        (gw.rules.clamp(max=1.5), [1, 0, 1.5]),
        (gw.rules.mask(torch.tensor([[False], [True], [True]])), [0, 0, 2]),
    ],
)
def test_sparse_gradients_are_ruled_as_dense_and_stay_sparse_e15(rule, want):
    table = nn.Embedding(3, 1, sparse=True)
    with gw.rewrite(table, params=rule):
        table(torch.tensor([2, 0, 2])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().flatten().tolist() == want


@pytest.mark.parametrize("side", SIDES)
def test_identity_passes_gradgradcheck_e16(side, float64):
    model = nn.Sequential(
        nn.Linear(2, 3), nn.SiLU(True), nn.GRUCell(3, 2), nn.Identity(), nn.ELU(inplace=True)
    )
    names, values = zip(*model.named_parameters(), strict=True)

    def run(x, *params):
        return torch.func.functional_call(model, dict(zip(names, params, strict=True)), x)

    with gw.rewrite(model, "*", **{side: same}):
        given = (torch.randn(2, 2, requires_grad=True), *values)
        assert torch.autograd.gradcheck(run, given, fast_mode=True)
        assert torch.autograd.gradgradcheck(run, given, fast_mode=True)


def test_a_rule_applies_each_time_a_gradient_crosses_its_edge_e16():
    x = leaf(3)
    (slope,) = torch.autograd.grad(gw.tap(x, gw.rules.scale(5)) ** 2, x, create_graph=True)
    assert (slope, torch.autograd.grad(slope, x)[0]) == (30, 50)


def test_the_forward_decides():
    layer, keep = line(1), torch.tensor([True, False])
    xs = [torch.ones(2, 1, requires_grad=True) for _ in range(3)]
    with gw.rewrite(layer, outputs=gw.rules.mask(keep[:, None])):
        first = layer(xs[0])
        keep.logical_not_()
        second = layer(xs[1])
    (first + second + layer(xs[2])).sum().backward()
    assert [x.grad.flatten().tolist() for x in xs] == [[1, 0], [0, 1], [1, 1]]


def test_a_site_keeps_its_value_through_later_in_place_ops():
    model, x = nn.Sequential(line(1), nn.ReLU(inplace=True)), torch.tensor([[1.0], [-2.0]])
    sites = []
    with gw.rewrite(model, "0", outputs=gw.at_forward(sites.append)):
        model(x)
    (site,) = sites
    assert (site.name, site.module, site.key) == ("0", model[0], ())
    assert torch.equal(site.value, x)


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


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, grad * x


def constrained(m, x):
    m.w.data = m.w.data.clamp(max=1)
    return x * m.w


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fn(lambda m, x: Times.apply(x, m.w), w=nn.Parameter(torch.randn(3))),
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


def test_copies_are_plain_and_removal_leaves_no_trace():
    model, x = nn.Sequential(line(2)), leaf(1)
    before = [dict(vars(m)) for m in model.modules()]
    with gw.rewrite(model, "0", **dict.fromkeys(SIDES, gw.rules.block())) as handle:
        assert gw.edges.rewritten(model[0]) and not gw.edges.rewritten(model)
        torch.save(model, file := io.BytesIO())
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        model(x)
    handle.remove()
    assert [vars(m) for m in model.modules()] == before and not gw.edges.rewritten(model[0])
    assert [torch.autograd.grad(m(x), x)[0].item() for m in (model, *copies)] == [2, 2, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_happens_without_gradients(mode):
    model, x = nn.Sequential(nn.Identity(), nn.PReLU()), torch.ones(2)
    rule = gw.at_forward(lambda site: pytest.fail("asked"))
    with gw.rewrite(model, "*", **dict.fromkeys(SIDES, rule)), mode():
        assert model[0](x) is x and not model(x).requires_grad


def test_an_unused_output_leaves_its_parameters_without_a_gradient():
    model = Fn(lambda m, x: (m.a(x), Times.apply(x, m.b)), a=line(1), b=nn.Parameter(torch.ones(1)))
    with gw.rewrite(model, inputs=same, outputs=same, params=same):
        first, second = model(leaf(1))
    first.backward()
    assert model.b.grad is None
    second.backward()
    assert model.b.grad == 1


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "rule, says",
    [
        (lambda g: None, "returned None.*return grad"),
        (lambda g: (g,), "returned a tuple.*same shape"),
        (lambda g: g.sum(), r"returned shape \(\).*same shape"),
        (lambda g: 1 / 0, "ZeroDivisionError"),
        (gw.rules.mask(torch.ones(7, dtype=torch.bool)), r"\(7,\) does not broadcast"),
        (gw.at_forward(lambda site: site.nothing), "AttributeError"),
        (gw.at_forward(lambda site: site.value), "returned a Tensor"),
    ],
)
def test_a_bad_rule_is_named_with_its_module_side_and_key(side, rule, says):
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(gw.RuleError, match=says) as caught, gw.rewrite(model, "0", **{side: rule}):
        model(leaf(1, 2)).sum().backward()
    assert f"{side} of '0' (Linear) at key (" in str(caught.value)


@pytest.mark.parametrize(
    "options, says",
    [
        ({}, "no rule"),
        ({"inputs": 0.5}, "not a function"),
        ({"inputs": gw.rules.scale}, "call it"),
        ({"inputs": same, "scaler": 2.0}, "GradScaler"),
        ({"where": "1", "params": same}, "has parameters"),
        ({"inputs": same, "outputs_for_params": same}, "container"),
    ],
)
def test_bad_arguments_leave_the_model_alone(options, says):
    model = nn.Sequential(line(1), nn.ReLU())
    with pytest.raises(gw.RuleError, match=says):
        gw.rewrite(model, **options)
    assert all("forward" not in vars(m) for m in model.modules())


def test_modules_that_are_never_called_say_why_e8():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    with pytest.warns(gw.GradwireWarning, match="without calling it. Select 'layers.0.self_attn'"):
        gw.rewrite(model, "**.out_proj", outputs=same).remove()
    with pytest.warns(gw.GradwireWarning, match=r"no forward.*'layers\.\*'"):
        gw.rewrite(model, "layers", outputs=same).remove()


def test_a_skipped_module_is_reported_at_removal():
    model = Fn(lambda m, x: m.used(x), used=line(1), spare=line(1))
    with pytest.warns(gw.GradwireWarning, match="never ran on 'spare'"):  # noqa: SIM117
        with gw.rewrite(model, "*", outputs=same):
            model(leaf(1)).backward()


def test_a_rule_attached_after_the_forward_warns_in_that_backward_f3():
    layer, x = line(2), leaf(1)
    y = layer(x)
    gw.rewrite(layer, inputs=gw.rules.block())
    with pytest.warns(gw.GradwireWarning, match="before the forward"):
        y.backward()
    assert x.grad == 2


def test_an_output_that_hides_its_tensors_warns():
    module = Fn(lambda x: torch.distributions.Normal(x, 1.0))
    with gw.rewrite(module, outputs=same), pytest.warns(gw.GradwireWarning, match="Normal"):
        module(leaf(1))


def test_tap_is_one_edge():
    x = leaf(1, -1)
    h = x * 1
    y = gw.tap(h, gw.at_forward(lambda site: gw.rules.mask(site.value > 0)))
    assert y.data_ptr() == h.data_ptr()
    (y + 10 * h).sum().backward()
    assert x.grad.tolist() == [11, 10]
    data = torch.ones(1)
    assert gw.tap(data, same) is data
    with pytest.raises(gw.RuleError, match="tensor first"):
        gw.tap(line(1), same)


def test_tap_survives_an_in_place_op():
    x = leaf(1, -1)
    gw.tap(x * 1, gw.rules.reverse(2)).relu_().sum().backward()
    (want,) = torch.autograd.grad(hooked(x, lambda g: -2 * g).relu().sum(), x)
    assert torch.equal(x.grad, want)
