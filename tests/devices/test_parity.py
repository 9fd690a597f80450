"""What differs on a device: values cannot be read at once, and a backward has its own thread."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.routing import zoo
from tests.routing.reference import assert_same, check, mlp, plain_gradients, score
from tests.support import DEVICE, gradients


@pytest.mark.parametrize(
    ("kind", "auto", "options"),
    [
        ("olmoe", "CausalLM", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("qwen3_moe", "CausalLM", {**zoo.MOE, "moe_intermediate_size": 16}),
        ("granitemoe", "CausalLM", zoo.MOE),
        ("mixtral", "CausalLM", {**zoo.MOE, "experts_implementation": "eager"}),
        ("llama", "SequenceClassification", zoo.GROUPED),
    ],
)
def test_a_padded_batch_with_the_models_own_loss(kind, auto, options):
    model, ids = zoo.hf(kind, auto, **options), torch.randint(3, 40, (4, 5))
    mask = torch.arange(5) < torch.tensor([[5], [3], [4], [5]])
    labels = ids.masked_fill(~mask, -100) if auto == "CausalLM" else ids[:, 0] % 2
    counted = labels[:, 1:] if labels.ndim == 2 else labels
    share = (counted[1:3] != -100).sum() / (counted != -100).sum()
    (share * model(ids[1:3], attention_mask=mask[1:3], labels=labels[1:3]).loss).backward()
    expected = gradients(model, clear=True)
    with gw.route(model, {"all": gw.REST}).batch({"all": [0, 1, 1, 0]}):
        loss = model(ids, attention_mask=mask, labels=labels).loss
    loss.backward()
    assert_same(gradients(model), expected, 1e-4)


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(3, 3), nn.Linear(3, 3), step

    def forward(self, x):
        return self.last(self.step(self.first(x)))


KEEP = torch.arange(5) < torch.tensor([[5], [2], [3], [4]])
ORDER = torch.tensor([2, 0, 3, 1])
# `make test-device` leaves out slow tests, and these matter most there.
compiles = pytest.mark.slow if DEVICE == "cpu" else lambda test: test


def padded_again(x):
    out = torch.zeros_like(x)
    out[KEEP] = x[KEEP].tanh()
    return out


APART = {
    "rows that are picked and padded again": padded_again,
    "a shuffle that is undone": lambda x: x + x[ORDER].sin()[ORDER.argsort()],
    "a mean of one example's rows": lambda x: torch.stack(
        [x.flatten(0, 1)[torch.tensor([5 * n, 5 * n + 2])].mean(0) for n in range(4)]
    ),
    "a detached mean of shuffled rows": lambda x: x - x[ORDER].detach().mean(0),
    "one token of each": lambda x: x[torch.arange(4), ORDER],
}


@pytest.mark.parametrize("step", APART)
def test_indices_that_keep_examples_apart(step, float64):
    x = torch.randn(4, 5, 3)
    check(Between(APART[step]), lambda m: score(m(x)), 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + x[ORDER],
        lambda x: x - x[ORDER].mean(0),
        lambda x: x[ORDER].view(2, 2, 5, 3).sum(1).repeat(2, 1, 1),
        lambda x: x + x[torch.arange(4).copy_(ORDER)],
    ],
)
def test_indices_that_mix_examples(step):
    model, x = Between(step), torch.randn(4, 5, 3)
    with pytest.raises(gw.RoutingError, match=r"mixes examples|reduces over"):
        check(model, lambda m: score(m(x)), 4)


def test_silence_is_checked_without_a_backward():
    model, x = Between(lambda x: torch.cat([x[ORDER], torch.ones(1, 5, 3)])), torch.randn(4, 5, 3)
    batch = gw.route(model, {"last": "last"}).batch({"last": 1}, silence={"last": ORDER == 0})
    with pytest.raises(gw.RoutingError, match="no one example"), torch.no_grad(), batch:
        model(x)


class Mixes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch._C.DisableTorchFunction():  # as a fused kernel is not seen
            return x + x.flip(0)

    @staticmethod
    def backward(ctx, grad):
        return grad + grad.flip(0)


@pytest.fixture
def older_thread():
    """As after some steps, this thread has numbered more nodes than autograd's own has."""
    x = torch.ones(1, requires_grad=True, device="cpu")
    for _ in range(5000):
        x.view_as(x)


def test_hidden_mixing_inside_a_reentrant_checkpoint(older_thread):
    model, x = Between(lambda x: checkpoint(inner, x, use_reentrant=True)), torch.randn(4, 3)
    inner = model.inner = Between(lambda x: x + Mixes.apply(x))
    with pytest.raises(gw.RoutingError):
        check(model, lambda m: score(m(x)), 4)


def test_a_params_rule_on_a_tied_layer_in_a_checkpoint(older_thread):
    model = Between(torch.tanh)
    model.last.weight, x = model.first.weight, torch.randn(4, 3)
    weight = model.first.weight
    halves = [weight.detach().requires_grad_() for _ in range(2)]
    ((x @ halves[0].T + model.first.bias).tanh() @ halves[1].T).sum().backward()
    gw.rewrite(model, "last", params=gw.rules.scale(2))
    checkpoint(model.last, model.first(x).tanh(), use_reentrant=False).sum().backward()
    torch.testing.assert_close(weight.grad, halves[0].grad + 2 * halves[1].grad)


def test_a_model_that_moves_after_it_was_routed():
    model, x, weights = mlp().cpu(), torch.randn(4, 4), [1, 0, 2, 1]
    expected = plain_gradients(copy.deepcopy(model).to(DEVICE), lambda m: score(m(x)), weights)
    router = gw.route(model, {"all": gw.REST})
    model.to(DEVICE)
    with router.batch({"all": weights}):
        score(model(x)).sum().backward()
    assert_same(gradients(model), expected, 1e-5)


@compiles
def test_watching_a_compiled_model():
    model, x = mlp(), torch.randn(4, 4)
    with gw.watch(model) as watcher:
        torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert watcher.report().layers["3"].grad_output_norm == pytest.approx(4)


@compiles
def test_a_compiled_rule_is_unscaled_in_the_scalers_first_step():
    model, scaler = nn.Sequential(nn.Linear(2, 1)), torch.amp.GradScaler(DEVICE, 1024.0)
    gw.rewrite(model, "0", outputs=gw.rules.clamp(-0.5, 0.5), scaler=scaler)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    scaler.scale(compiled(torch.ones(1, 2)).sum()).backward()
    assert model[0].bias.grad.item() == 512
