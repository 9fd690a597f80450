"""Rules under the less usual ways of running autograd."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.module_io.helpers import SIDES, Fn, leaf, line, same
from tests.support import DEVICE


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_rules_run_under_torch_func(side):
    model = nn.Sequential(line(2), nn.ReLU(inplace=True))
    x = torch.tensor([[1.0], [-1.0], [3.0]], requires_grad=True)
    with gw.rewrite(model, ["0", "1"], **{side: gw.rules.scale(3)}):
        each = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        torch.func.vmap(model)(x).sum().backward()
    assert each.flatten().tolist() == x.grad.flatten().tolist() == [18, 0, 18]


def test_params_rules_give_clipped_per_example_gradients():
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
def test_nothing_outlives_the_backward_without_the_collector(side):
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
def test_lazy_modules_work_from_their_first_call(where):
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
def test_sparse_gradients_are_ruled_as_dense_and_stay_sparse(rule, want):
    table = nn.Embedding(3, 1, sparse=True)
    with gw.rewrite(table, params=rule):
        table(torch.tensor([2, 0, 2])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().flatten().tolist() == want


@pytest.mark.parametrize("side", SIDES)
def test_identity_passes_gradgradcheck(side, float64):
    if side == "outputs_for_params" and DEVICE != "cpu":
        pytest.skip("a limit on devices: see docs/stacks.md")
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


def test_a_rule_applies_each_time_a_gradient_crosses_its_edge():
    x = leaf(3)
    (slope,) = torch.autograd.grad(gw.tap(x, gw.rules.scale(5)) ** 2, x, create_graph=True)
    assert (slope, torch.autograd.grad(slope, x)[0]) == (30, 50)


def test_an_output_that_is_a_view_of_the_input_works_under_jacrev():
    model = nn.Sequential(line(2), nn.Flatten(0))
    with gw.rewrite(model, "*", inputs=gw.rules.scale(3)):
        assert torch.func.jacrev(model)(torch.ones(1, 1)) == 18


@pytest.mark.parametrize("side", SIDES)
def test_a_reentrant_checkpoint_retains_its_rules_if_the_backward_does(side):
    layer, x = line(2), leaf(1)
    with gw.rewrite(layer, **{side: gw.rules.scale(torch.tensor(3.0))}):
        loss = checkpoint(layer, x, use_reentrant=True)
    loss.backward(retain_graph=True)
    loss.backward()
    want = {"inputs": (12, 2), "outputs": (12, 6)}.get(side, (4, 6))
    assert (x.grad, layer.weight.grad) == want


@pytest.mark.parametrize("side", SIDES)
def test_a_rule_that_no_gradient_can_reach_warns(side):
    nearest = Fn(lambda m, x: m.codes[x.argmax()], codes=nn.Parameter(torch.ones(2)))
    nearest.requires_grad_(side == "inputs")
    with (
        pytest.warns(gw.GradwireWarning, match=f"no gradient for its {side} rule"),
        gw.rewrite(nearest, **{side: same}),
    ):
        nearest(leaf(1, 2))


def test_that_warning_comes_in_the_first_backward_and_spares_a_side_loss():
    def quantize(m, x):
        m.loss = x.sum() if m.training else None
        return m.codes[x.argmax()]

    nearest = Fn(quantize, codes=nn.Parameter(torch.ones(2)))
    with gw.rewrite(nearest, inputs=same):
        nearest(leaf(1, 2)).backward()
    gw.rewrite(nearest.eval(), inputs=same)
    with pytest.warns(gw.GradwireWarning, match="straight_through"):
        nearest(leaf(1, 2)).backward()
