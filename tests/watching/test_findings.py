import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.support import slow_except
from tests.watching.reference import (
    Apply,
    Net,
    found,
    gpt2,
    linears,
    mlp,
    next_token,
    report_of,
    squared,
    train,
)


def classify(x, classes=10):
    labels = torch.randint(classes, (len(x),))
    return lambda model: F.cross_entropy(model(x), labels)


def vision(name, size=32, **options):
    models = pytest.importorskip("torchvision.models")
    return getattr(models, name)(num_classes=10, **options), classify(torch.randn(8, 3, size, size))


def vit():
    models = pytest.importorskip("torchvision.models")
    # Its head starts at zero, so in the first step no other layer gets any gradient.
    model = models.VisionTransformer(32, 8, 3, 2, 32, 64, num_classes=10)
    return model, classify(torch.randn(8, 3, 32, 32))


def lstm():
    parts = {"embed": nn.Embedding(50, 16), "rnn": nn.LSTM(16, 32, 2, batch_first=True)}
    model = Net(lambda s, x: s.head(s.rnn(s.embed(x))[0][:, -1]), **parts, head=nn.Linear(32, 10))
    return model, classify(torch.randint(50, (8, 20)))


def convnext():
    timm = pytest.importorskip("timm")
    model = timm.create_model("convnext_atto", num_classes=10, depths=(1, 1, 1, 1))
    return model, classify(torch.randn(4, 3, 32, 32))


def lora():
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config), next_token(torch.randint(64, (4, 16)))


HEALTHY = {
    "resnet18": lambda: vision("resnet18"),
    "resnet18, zero residual": lambda: vision("resnet18", zero_init_residual=True),
    "gpt2": lambda: (gpt2(), next_token(torch.randint(64, (4, 16)))),
    "vit": vit,
    "lstm": lstm,
    "layer scale": convnext,
    "lora": lora,
    "relu mlp": lambda: (mlp(6, 64, nn.ReLU), classify(torch.randn(64, 64), 4)),
}


@pytest.mark.parametrize("case", slow_except(HEALTHY, "gpt2", "relu mlp"))
def test_a_healthy_run_has_no_findings_at_any_step(case):
    model, loss = HEALTHY[case]()
    optimizer, watcher = torch.optim.AdamW(model.parameters(), 1e-3), gw.watch(model)
    for _ in range(7):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        assert watcher.report().findings == []


def test_nan_born_in_a_layers_backward(loss):
    model = mlp()
    model[3] = Apply(lambda x: (x * 0).sqrt() + x)
    report = report_of(model, loss, steps=3)
    assert found(report) == [("non_finite", "3")]
    assert report.findings[0].layers == ("3", "0", "1", "2")
    assert "passed on a non-finite one, at step 0" in report.findings[0].message


@pytest.mark.parametrize("function", [torch.log, lambda x: (x * 0).log(), lambda x: x * 1e39])
def test_nan_or_infinity_born_in_a_layers_forward(loss, function):
    model = mlp()
    model[3] = Apply(function)
    report = report_of(model, loss, steps=2)
    assert found(report) == [("non_finite", "3")]
    assert "output of '3' (Apply)" in report.findings[0].message


@pytest.mark.parametrize("frozen", [False, True])
def test_a_nan_weight(loss, frozen):
    model = mlp()
    model[2].weight.data[0, 0] = math.nan
    model[:3].requires_grad_(not frozen)
    assert found(report_of(model, loss)) == [("non_finite", "2")]


def test_nan_in_the_data():
    x = torch.randn(8, 32)
    x[3, 3] = math.nan
    report = report_of(mlp(), squared(x))
    assert found(report) == [("non_finite", "0")]
    assert "input of '0'" in report.findings[0].message
    assert report.layers["6"].grad_output.non_finite == 4
    assert math.isnan(report.layers["6"].grad_output.max)


def test_nan_born_between_layers_or_in_the_loss(loss):
    model = linears(lambda s, x: s.c((s.b(s.a(x)) * 0).sqrt()))
    assert found(report_of(model, loss)) == [("non_finite", "b")]
    report = report_of(mlp(), lambda model: (model(torch.randn(8, 32)) * 0).sqrt().sum())
    assert found(report) == [("non_finite", "6")]
    assert "in the loss" in report.findings[0].message


def test_nan_born_in_a_penalty_on_a_parameter(loss):
    model = mlp()
    nn.init.zeros_(model[2].bias)
    report = report_of(model, lambda model: loss(model) + model[2].bias.sqrt().sum())
    assert found(report) == [("non_finite", "2")]


def test_a_masks_infinities_are_not_blamed(loss):
    model = mlp()
    model[1] = nn.Sequential(Apply(lambda x: x.masked_fill(x > 1, -math.inf)), nn.Softmax(-1))
    model[3] = Apply(lambda x: (x * 0).sqrt() + x)
    assert found(report_of(model, loss)) == [("non_finite", "3")]


def test_a_nan_that_did_no_harm_is_not_blamed(loss):
    model = mlp()
    model[3] = Apply(lambda x: (x * 0).sqrt() + x)
    cleaned = nn.Sequential(Apply(torch.log), Apply(torch.nan_to_num), model)
    assert found(report_of(cleaned, loss)) == [("non_finite", "2.3")]


@pytest.mark.parametrize("steps", [0, 2])
def test_a_nan_loss_that_stops_the_run_before_its_backward(loss, steps):
    model = mlp()
    watcher = gw.watch(model)
    train(model, loss, steps)
    loss(model)
    assert watcher.report().findings == []
    model[2].weight.data[0, 0] = math.nan
    loss(model)
    report = watcher.report()
    assert found(report) == [("non_finite", "2")]
    for text in (str(report), report._repr_html_()):
        assert f"at step {steps}" in text
        assert "has followed" in text


def test_one_bad_step_is_remembered_however_long_ago(loss):
    model = mlp(1)
    watcher = gw.watch(model)
    for step in range(140):
        (loss(model) * (math.inf if step == 7 else 1)).backward()
    report = watcher.report()
    assert 7 not in report.history_steps
    assert found(report) == [("non_finite", "2")]
    assert "at step 7" in report.findings[0].message


@pytest.mark.parametrize("depth", [10, 80])
def test_vanishing_with_depth(loss, depth):
    report = report_of(mlp(depth, activation=nn.Sigmoid), loss, steps=2)
    assert found(report) == [("vanishing", "0")]
    assert str(2 * depth) not in report.findings[0].layers


@pytest.mark.parametrize(("kind", "factor"), [("vanishing", 1e-9), ("exploding", 1e9)])
def test_one_layer_that_changes_the_scale(loss, kind, factor):
    def scaled(x):
        return x.detach() + (x - x.detach()) * factor

    model = mlp(4)
    model[3] = Apply(scaled)
    report = report_of(model, loss)
    assert found(report) == [(kind, "3")]
    assert report.findings[0].layers == ("0", "2")
    between = linears(lambda s, x: s.c(scaled(s.b(s.a(x)))))
    assert found(report_of(between, loss)) == [(kind, "b")]


def test_exploding_with_depth(loss):
    model = mlp(12, activation=nn.ReLU)
    for layer in model[::2]:
        nn.init.normal_(layer.weight)
    assert found(report_of(model, loss)) == [("exploding", "0")]


def test_a_run_that_diverges_explodes_and_then_overflows(loss):
    model = nn.Sequential(nn.Linear(32, 32))
    report = report_of(model, loss, steps=8, lr=50)
    assert found(report) == [("update_too_large", "0"), ("exploding", "0")]
    report = report_of(model, loss, steps=100, lr=50)
    assert found(report) == [("non_finite", "0"), ("exploding", "0")]


@pytest.mark.parametrize("dead", [28, 32])
@pytest.mark.parametrize("functional", [False, True])
def test_dead_units(loss, dead, functional):
    model = linears(lambda s, x: s.c((F.relu if functional else s.act)(s.b(s.a(x).tanh()))))
    if not functional:
        model.act = nn.ReLU(inplace=True)
    model.b.bias.data[:dead] = -100
    report = report_of(model, loss, steps=2)
    assert found(report) == [("dead_units", "b")]
    assert report.layers["b"].dead_share == dead / 32
    assert report.layers["c"].dead_share == 0


def test_dead_channels_are_found_at_the_norm_that_kills_them():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    model[1].bias.data[:7] = -100
    assert found(report_of(model, squared(torch.randn(4, 3, 8, 8)))) == [("dead_units", "1")]


def test_units_that_die_late(loss):
    model = mlp(2, activation=nn.ReLU)
    watcher = gw.watch(model)
    train(model, loss, steps=20)
    assert watcher.report().findings == []
    model[0].bias.data[:28] = -100
    train(model, loss, steps=20)
    assert ("dead_units", "0") in found(watcher.report())


def test_a_nan_does_not_hide_dead_units(loss):
    model = mlp(2, activation=nn.ReLU)
    model[0].bias.data[:28] = -100
    watcher = gw.watch(model)
    train(model, loss, steps=2)
    train(model, lambda model: loss(model) * math.nan, steps=2)
    assert found(watcher.report()) == [("non_finite", "4"), ("dead_units", "0")]


def test_sparse_units_are_not_dead():
    model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 4))
    model[0].bias.data[:] = -1.4
    report = report_of(model, squared(torch.randn(20, 32)))
    assert report.layers["0"].dead_share > 0.7
    assert report.findings == []


def test_one_example_does_not_make_units_dead():
    model = mlp(2, activation=nn.ReLU)
    model[0].bias.data[:] = -0.5
    assert report_of(model, squared(torch.randn(1, 32))).findings == []


def test_a_loss_may_read_one_unit_of_each_head(loss):
    model = linears(lambda s, x: s.b(h := s.a(x))[:, 0] + s.c(h)[:, 1])
    assert report_of(model, loss).findings == []


@pytest.mark.parametrize(
    "cut", [torch.Tensor.detach, torch.round, lambda x: x * 0], ids=["detach", "round", "zero"]
)
def test_a_cut(loss, cut):
    report = report_of(linears(lambda s, x: s.c(cut(s.b(s.a(x) * 9)) + 1)), loss)
    assert found(report) == [("no_gradient", "b")]
    assert report.findings[0].layers == ("a", "b")


def test_an_unused_output_branch_and_parameter(loss):
    model = linears(lambda s, x: (s.b(x), s.c(s.a(x)))[1])
    model.spare = mlp()
    model.token = nn.Parameter(torch.ones(3))
    report = report_of(model, loss)
    assert found(report) == [("no_gradient", where) for where in ("b", "spare", "")]
    assert "'token'" in report.findings[2].message
    assert report.layers["b"].param_grad_norm is None


def test_weights_that_stay_at_zero(loss):
    model = mlp()
    for layer in model[::2]:
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    report = report_of(model, lambda model: (model(torch.randn(64, 32)) - 1).square().mean())
    assert found(report) == [("no_gradient", "4")]


def test_branches_that_take_turns(loss):
    turns = iter("ababab")
    model = linears(lambda s, x: s.c(getattr(s, next(turns))(x)))
    assert report_of(model, loss, steps=6).findings == []


def test_turns_that_keep_in_time_with_every(loss):
    turns = iter("ababab")
    model = linears(lambda s, x: s.c(getattr(s, next(turns))(x)))
    report = report_of(model, loss, steps=6, every=2)
    assert report.layers["b"].param_grad is None
    assert report.findings == []


def test_a_backward_for_the_input_alone():
    model, x = mlp(), torch.randn(64, 32, requires_grad=True)
    with gw.watch(model) as watcher:
        torch.autograd.grad(model(x).sum(), x)
    assert watcher.report().layers["0"].grad_input_norm > 0
    assert watcher.report().findings == []
