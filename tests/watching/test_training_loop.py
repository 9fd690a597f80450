"""Each planted fault is delivered within 32 steps, and a healthy run gets no finding."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

import gradwire as gw
from tests.support import DEVICE, slow_except
from tests.watching.loops import BODIES, batch_loss, classifier, kinds, perceptron, run
from tests.watching.reference import Net, found, gpt2, next_token

every_body = pytest.mark.parametrize("body", BODIES)
one_fast_body = pytest.mark.parametrize(
    "body", [BODIES[0], *(pytest.param(body, marks=pytest.mark.slow) for body in BODIES[1:])]
)


def delivered(model, optimizer, **options):
    told = []
    with gw.watch(model, on_finding=told.append):
        run(model, optimizer, **options)
    return told


def in_fp16(factor):
    def loss(model):
        with torch.autocast(DEVICE, torch.float16):
            return batch_loss(model) * factor

    return loss


FAULTS = {
    "not_in_optimizer": (lambda m: Adam(m.head.parameters()), {}, "Give the optimizer"),
    "never_stepped": (lambda m: Adam(m.parameters()), {"step": False}, "optimizer.step()"),
    "not_zeroed": (lambda m: Adam(m.parameters()), {"zero": False}, "optimizer.zero_grad()"),
    "update_too_small": (lambda m: Adam(m.parameters(), 1e-10), {}, "Raise the learning rate"),
    "underflow": (lambda m: SGD(m.parameters()), {"loss": in_fp16(1e-5)}, "GradScaler"),
}


@one_fast_body
@pytest.mark.parametrize("kind", FAULTS)
def test_one_fault_gives_one_finding(body, kind):
    model, (make, options, advice) = classifier(body), FAULTS[kind]
    (finding,) = delivered(model, make(model), **options)
    assert finding.kind == kind
    assert f"'{finding.where}'" in finding.evidence
    assert advice in finding.advice
    assert ("head" in finding.layers) == (kind != "not_in_optimizer")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["not_in_optimizer", "never_stepped", "not_zeroed"])
@pytest.mark.parametrize("style", [{"accumulate": 8}, {"zero": "in place"}], ids=str)
def test_a_fault_under_accumulation_or_zeroing_in_place(kind, style):
    model, (make, options, _) = classifier(perceptron), FAULTS[kind]
    assert [f.kind for f in delivered(model, make(model), **style | options)] == [kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["never_stepped", "not_zeroed", "update_too_small"])
def test_a_fault_that_starts_late(kind):
    model, told = classifier(perceptron), []
    optimizer = Adam(model.parameters())
    gw.watch(model, on_finding=told.append)
    run(model, optimizer, 23)
    optimizer.param_groups[0]["lr"] = 1e-10 if kind == "update_too_small" else 1e-3
    run(model, optimizer, **FAULTS[kind][1])
    assert [finding.kind for finding in told] == [kind]


@one_fast_body
@pytest.mark.parametrize("rate", [1, 10])
def test_a_learning_rate_far_too_high_stays_in_the_report(body, rate):
    model = classifier(body)
    optimizer, watcher = Adam(model.parameters(), rate), gw.watch(model)
    run(model, optimizer, 3)
    optimizer.param_groups[0]["lr"] = 1e-3
    run(model, optimizer, 20)
    report = watcher.report()
    assert report.layers["head"].update_ratio < 1e-2
    assert kinds(report)[0] == "update_too_large"
    assert "After step 0" in report.findings[0].evidence


def test_an_explosion_that_has_passed_stays_in_the_report():
    model, factors = classifier(perceptron), iter([1, 1e6, *[1] * 20])
    with gw.watch(model) as watcher:
        run(model, Adam(model.parameters()), 22, lambda model: batch_loss(model) * next(factors))
    assert kinds(watcher.report()) == ["exploding"]
    assert "at step 1." in watcher.report().findings[0].evidence


@one_fast_body
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
def test_saturated_activations(body, activation):
    model = classifier(body, activation)
    for parameter in model.body.parameters():
        parameter.data *= 50
    (finding,) = delivered(model, Adam(model.parameters()), steps=16)
    assert finding.kind == "saturated"
    assert type(model.get_submodule(finding.where)) is activation


@pytest.mark.parametrize("how", ["mean", "sum", "by hand"])
def test_a_batch_whose_labels_are_all_masked(how):
    def loss(model):
        logits, labels = model(torch.randn(16, 4, 4)), torch.full((16,), -100)
        if how == "by hand":
            return (logits[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum()
        return F.cross_entropy(logits, labels, reduction=how)

    model = classifier(perceptron)
    with gw.watch(model) as watcher:
        loss(model).backward()
    assert found(watcher.report()) == [("no_gradient" if how == "sum" else "non_finite", "head")]
    assert "labels are all masked" in watcher.report().findings[0].advice


def test_a_nan_loss_with_a_finite_gradient():
    model = nn.Linear(4, 3)
    with gw.watch(model) as watcher:
        model(torch.randn(32, 4))[:, 0].log().mean().backward()
    assert model.weight.grad.isfinite().all()
    assert found(watcher.report()) == [("non_finite", "")]
    assert "The loss" in watcher.report().findings[0].evidence


def scheduled(schedule, rate=1e-3):
    def train(model):
        optimizer = AdamW(model.parameters(), rate)
        run(model, optimizer, 48, then=schedule(optimizer).step)

    return train


def by_hand(model):
    for _ in range(32):
        batch_loss(model).backward()
        for parameter in model.parameters():
            parameter.data -= 1e-2 * parameter.grad
            parameter.grad.data.zero_()


def warmed_up_by_hand(model):
    optimizer, rates = Adam(model.parameters(), 0), (step * 1e-10 for step in range(99))
    run(model, optimizer, then=lambda: optimizer.param_groups[0].update(lr=next(rates)))


def frozen_backbone(model):
    model.body.requires_grad_(False)
    run(model, Adam(model.head.parameters()))


def held_backbone(model):
    with gw.freeze(model, "body"):
        run(model, Adam(model.head.parameters()))


def idle_region(model):
    router = gw.route(model, {"idle": "head", "rest": gw.REST}, hold_idle=True)

    def loss(model):
        with router.batch({"idle": 0, "rest": 1}):
            return batch_loss(model)

    groups = [{"params": model.head.parameters(), "lr": 1e-4}, {"params": model.body.parameters()}]
    run(model, Adam(groups), loss=loss)


def in_the_backward(model):
    for parameter in model.parameters():
        optimizer = Adam([parameter])
        parameter.register_post_accumulate_grad_hook(
            lambda _, o=optimizer: (o.step(), o.zero_grad())[1]
        )
    run(model, None, step=False, zero=False)


HEALTHY = {
    "warm-up from zero": scheduled(lambda o: LambdaLR(o, lambda step: step / 1e5), 1e-5),
    "warm-up by hand": warmed_up_by_hand,
    "decay to zero": scheduled(lambda o: CosineAnnealingLR(o, 48)),
    "Adam at 1e-5": lambda m: run(m, Adam(m.parameters(), 1e-5)),
    "SGD at 1e-5": lambda m: run(m, SGD(m.parameters(), 1e-5)),
    "Adam at 3e-2": lambda m: run(m, Adam(m.parameters(), 3e-2)),
    "SGD at 0.1": lambda m: run(m, SGD(m.parameters(), 0.1, 0.9), zero="in place"),
    "accumulation over 8": lambda m: run(
        m, Adam(m.parameters()), 48, accumulate=8, zero="in place"
    ),
    "accumulation over 64": lambda m: run(m, Adam(m.parameters()), 144, accumulate=64),
    "updates by hand": by_hand,
    "steps inside the backward": in_the_backward,
    "frozen backbone": frozen_backbone,
    "held backbone": held_backbone,
    "idle region": idle_region,
    "fp16": lambda m: run(m, Adam(m.parameters()), loss=in_fp16(1)),
}


@pytest.mark.parametrize("case", slow_except(HEALTHY, "warm-up from zero", "accumulation over 8"))
def test_a_healthy_loop_gets_no_finding(case):
    model = classifier(perceptron)
    with gw.watch(model, on_finding="raise") as watcher:
        HEALTHY[case](model)
    assert watcher.report().findings == []


@pytest.mark.slow
@every_body
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
def test_healthy_tanh_and_sigmoid_networks(body, activation):
    model = classifier(body, activation)
    assert delivered(model, Adam(model.parameters(), 1e-2), steps=64) == []


def test_large_steps_that_help_are_no_fault():
    model = nn.Linear(1, 1)

    def loss(model):
        return (model(x := torch.randn(64, 1)) - 500 * x).square().mean()

    assert delivered(model, SGD(model.parameters(), 0.1), loss=loss) == []


@pytest.mark.slow
def test_lora():
    import peft

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model, loss = peft.get_peft_model(gpt2(), config), next_token(torch.randint(64, (4, 16)))
    assert delivered(model, AdamW(model.parameters(), 1e-2), loss=loss) == []


@pytest.mark.slow
def test_sparse_experts():
    def wiring(self, x):
        x = x.flatten(1)
        weight, chosen = self.gate(x).softmax(1).max(1)
        out = torch.zeros(len(x), 4)
        for index in chosen.unique().tolist():
            rows = chosen == index
            out[rows] = self.experts[index](x[rows]) * weight[rows, None]
        return out

    experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(16))
    model = Net(wiring, gate=nn.Linear(16, 16), experts=experts)
    assert delivered(model, Adam(model.parameters()), steps=48) == []


@pytest.mark.parametrize("watched", ["both", "generator", "critic"])
def test_a_gan(watched):
    both = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    generator, critic = both.values()
    first, second = Adam(critic.parameters()), Adam(generator.parameters())
    watcher = gw.watch(both if watched == "both" else both[watched], on_finding="raise")
    for _ in range(8):
        for _ in range(5):
            first.zero_grad()
            (
                critic(generator(torch.randn(8, 2))) - critic(torch.randn(8, 2))
            ).exp().mean().backward()
            first.step()
        second.zero_grad()
        (-critic(generator(torch.randn(8, 2)))).mean().backward()
        second.step()
    report = watcher.report()
    assert all(0 < layer.update_ratio < 0.1 for layer in report.layers.values())
    assert report.optimizer_steps == {"both": 48, "generator": 8, "critic": 40}[watched]


class Overshoot(torch.optim.Optimizer):
    """A wrapper that runs the step hooks itself, and moves the parameters after the inner step."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data *= 0.9


def lookahead(inner):
    return pytest.importorskip("timm.optim").Lookahead(inner, k=2)


@pytest.mark.parametrize("wrap", [Overshoot, pytest.param(lookahead, marks=pytest.mark.slow)])
def test_the_update_ratio_under_a_wrapper(wrap):
    model, expected = classifier(perceptron), []
    optimizer, watcher = wrap(Adam(model.parameters())), gw.watch(model)
    for _ in range(4):
        old = nn.utils.parameters_to_vector(model.head.parameters())
        run(model, optimizer, 1)
        new = nn.utils.parameters_to_vector(model.head.parameters())
        expected.append(((new - old).norm() / old.norm()).item())
    report = watcher.report()
    assert report.layers["head"].history["update_ratio"] == pytest.approx(expected, rel=1e-4)
    assert (report.steps, report.optimizer_steps) == (4, 4)


@pytest.mark.parametrize("where", [None, "a", ["", "a"]], ids=str)
def test_the_total_norm_is_the_whole_models_with_a_tied_weight_counted_once(where):
    model = Net(lambda s, x: s.c(s.b(s.a(x))), **{name: nn.Linear(4, 4) for name in "abc"})
    model.b.weight, expected = model.a.weight, []
    watcher = gw.watch(model, where)
    for x in torch.randn(2, 8, 4):
        grads = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
        expected += [nn.utils.get_total_norm(grads).item()] * 2
        model(x).square().sum().backward()
    report = watcher.report()
    assert report.total_grad_norm_history == pytest.approx(expected)
    assert report.scalars()["gradwire/total_grad_norm"] == report.total_grad_norm
    assert math.isclose(report.total_grad_norm, expected[-1], rel_tol=1e-6)
