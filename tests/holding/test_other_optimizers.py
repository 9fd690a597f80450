"""Holds and `hold_idle` under optimizers as they are: fused, factored, hooked, wrapped, 8-bit."""

import copy
import gc

import pytest
import torch
from torch import nn, optim

import gradwire as gw
from tests.holding import support as s

ROWS = gw.out_features("0", [0, 1])


def routed_steps(model, router, optimizer, weights):
    for weight in weights:
        model.zero_grad()
        with router.batch({"some": weight, "rest": 1}):
            s.loss_of(model).backward()
        optimizer.step()


def idle_router(model, region=ROWS):
    return gw.route(model, {"some": region, "rest": gw.REST}, hold_idle=True)


@pytest.mark.parametrize("hold", [gw.freeze, gw.prune])
def test_step_hooks_see_entries_still_and_cannot_move_them(hold):
    model, seen = s.mlp(), []
    s.train(model, optimizer := s.adamw(model))

    def hook(*_):
        seen.append(copy.deepcopy(model))
        for parameter in model.parameters():
            parameter.data.add_(1)

    optimizer.register_step_post_hook(hook)
    with hold(model, s.region()):
        expected = s.values(model)
        s.train(model, optimizer)
    for each in (*seen, model):
        s.assert_held(each, expected)


def test_a_step_hook_does_not_change_what_an_idle_layer_learns():
    results = []
    for hooked in (False, True):
        optimizer = s.adamw(model := s.mlp())
        if hooked:
            optimizer.register_step_post_hook(lambda *_: None)
        with idle_router(model, "0") as router:
            routed_steps(model, router, optimizer, [0, 1, 0, 1])
        results.append(model)
    s.assert_same(results[0], s.values(results[1]))


@pytest.mark.parametrize("options", [{"fused": True}, {"dampening": 0.5}], ids=str)
def test_sgd_with_a_layer_that_was_idle_in_the_first_step(options):
    model, reference = s.mlp(), s.mlp()
    optimizer, plain = (optim.SGD(m.parameters(), 0.1, 0.9, **options) for m in (model, reference))
    with idle_router(model, "0") as router:
        routed_steps(model, router, optimizer, [0, 1])
    for weight in (0, 1):
        plain.zero_grad()
        s.loss_of(reference).backward()
        for parameter in reference[0].parameters():
            parameter.grad *= weight
        plain.step()
    torch.testing.assert_close(s.values(model), s.values(reference))


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("form", ["entries", "rows", "columns", "whole"])
def test_a_masked_gradient_keeps_the_memory_format(form, create_graph):
    layer = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    region = {
        "entries": gw.entries("weight", torch.rand(4, 3, 3, 3) < 0.5),
        "rows": gw.out_features("", [0]),
        "columns": gw.in_features("", [0]),
        "whole": "weight",
    }[form]
    layer(torch.randn(2, 3, 5, 5)).square().sum().backward(create_graph=create_graph)
    with gw.freeze(layer, region):
        assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("library", ["torch", pytest.param("transformers", marks=pytest.mark.slow)])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_idle_region_keeps_its_factored_state(library, axis):
    model = s.mlp()
    if library == "torch":
        optimizer, key = optim.Adafactor(model.parameters()), ("row_var", "col_var")[axis]
    else:
        optimizer = pytest.importorskip(library).Adafactor(model.parameters())
        key = ("exp_avg_sq_row", "exp_avg_sq_col")[axis]
    with idle_router(model, (gw.out_features, gw.in_features)[axis]("0", [0, 1])) as router:
        routed_steps(model, router, optimizer, [1])
        before = optimizer.state[model[0].weight][key].flatten().clone()
        routed_steps(model, router, optimizer, [0, 0])
    same = optimizer.state[model[0].weight][key].flatten() == before
    assert same[:2].all() and not same[2:].any()


def own_lookahead(base):
    class Lookahead(optim.Optimizer):  # without `Optimizer.__init__`
        def __init__(self):
            self.param_groups = base.param_groups
            self.slow = {p: torch.ones_like(p) for p in base.param_groups[0]["params"]}

        def step(self):
            base.step()
            for parameter, slow in self.slow.items():
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

    return Lookahead()


def timm_lookahead(base):
    return pytest.importorskip("timm.optim").Lookahead(base, k=2)


@pytest.mark.parametrize("hold", [gw.freeze, gw.prune, idle_router])
@pytest.mark.parametrize(
    "wrap", [own_lookahead, pytest.param(timm_lookahead, marks=pytest.mark.slow)]
)
def test_a_wrapper_that_skips_the_base_class(wrap, hold):
    model = s.mlp()
    optimizer = wrap(s.adamw(model))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    for _ in range(3):
        optimizer.step()
    with hold(model, ROWS):
        before = model[0].weight.detach().clone()
        model[0].weight.grad[:2] = model[0].bias.grad[:2] = 0
        for _ in range(3):
            optimizer.step()
        if wrap is timm_lookahead and hold is not idle_router:
            optimizer.sync_lookahead()
        assert (model[0].weight == before).all(1).tolist() == [True] * 2 + [False] * 3


def test_a_class_that_is_defined_under_a_hold_is_reached_and_left_as_it_was():
    model = s.mlp()
    with gw.freeze(model, s.region()):
        optimizer = own_lookahead(s.adamw(model))
        optimizer.step()
        s.assert_held(model, s.values(s.mlp()))
    gc.collect()
    assert not hasattr(type(optimizer).step, "__wrapped__")


@s.HOLDS
def test_schedule_free(hold):
    kind, model = pytest.importorskip("schedulefree").AdamWScheduleFree, s.mlp()
    optimizer = kind(model.parameters(), lr=0.05, weight_decay=0.1)
    optimizer.train()
    s.train(model, optimizer)
    with hold(model, s.region()):
        expected = s.values(model)
        s.train(model, optimizer)
        trained = s.values(model)
        optimizer.eval()
        s.assert_held(model, expected)
        assert not torch.equal(model[0].weight, trained["0.weight"])
        optimizer.train()
    released = s.values(model)
    optimizer.eval()  # the optimizer's own copy has no older values to pull them to
    s.assert_held(model, released)


@pytest.mark.slow
def test_lomo():
    model = s.mlp()
    optimizer = pytest.importorskip("lomo_optim").Lomo(model, weight_decay=0.1)
    with gw.freeze(model, s.region()):
        optimizer.fused_backward(s.loss_of(model), 0.1)
    s.assert_held(model, s.values(s.mlp()))
    assert not torch.equal(model[0].weight, s.mlp()[0].weight)
    with idle_router(model), pytest.raises(gw.GradwireError, match="hold_idle cannot work"):
        optimizer.fused_backward(model[0].weight.sum(), 0.1)


def step_in_backward(model):
    for parameter in model.parameters():
        optimizer = optim.AdamW([parameter], lr=0.05, weight_decay=0.3)
        parameter.register_post_accumulate_grad_hook(
            lambda _, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
        )


@s.HOLDS
def test_steps_inside_the_backward(hold):
    model, reference = s.mlp(), s.mlp()
    step_in_backward(model)
    with hold(model, s.region()):
        expected, plain = s.values(model), s.adamw(reference)
        for seed in range(3):
            s.loss_of(model, seed).backward()
            s.put_by_hand(reference, expected)
            plain.zero_grad()
            s.loss_of(reference, seed).backward()
            s.mask_by_hand(reference)
            plain.step()
        s.put_by_hand(reference, expected)
        s.assert_same(model, s.values(reference))


def test_steps_inside_the_backward_cost_what_their_own_parameters_cost():
    def work(count):
        model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(count)])
        step_in_backward(model)
        with gw.freeze(model, gw.in_features(nn.Linear, [0])):
            return s.python_calls(model(torch.ones(2)).sum().backward)

    work(1)
    assert work(40) < 4.2 * work(10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["bitsandbytes.optim", "torchao.optim"])
def test_8_bit_state(library):
    model = nn.Sequential(nn.Linear(4, 1024))
    optimizer = pytest.importorskip(library).AdamW8bit(model.parameters(), lr=0.01)
    with torch.compiler.set_stance("force_eager"):
        s.train(model, optimizer, 2)
        with idle_router(model) as router:
            before = model[0].weight.detach().clone()
            routed_steps(model, router, optimizer, [0])
            assert torch.equal(model[0].weight[:2], before[:2])
        with gw.prune(model, ROWS):
            s.train(model, optimizer, 1)
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert not model[0].weight[:2].any()
