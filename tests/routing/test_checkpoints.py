"""Routing under activation checkpointing and autocast."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.routing.custom_models import BODIES, Custom, N
from tests.routing.reference import (
    assert_same,
    check,
    check_silence,
    gradients,
    mlp,
    per_region,
    random_masks,
    regions_of,
    score,
    some_weights,
)
from tests.routing.zoo import ZOO
from tests.support import DEVICE, slow_except

flavours = pytest.mark.parametrize("reentrant", [False, True])


@flavours
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "name", slow_except(["GPT-2", "Llama", "T5", "BERT", "Mixtral, expert loop"], "Llama")
)
def test_the_switch_of_transformers(name, reentrant):
    model, losses, options = ZOO[f"transformers {name}"]()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, losses, N, **options)


@flavours
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["time-major", "einsum", "class token", "experts", "loop"])
def test_nested_checkpoints_with_silence(name, reentrant):
    def body(m, x):
        def inner(t):
            return checkpoint(lambda u: BODIES[name](m, u.flip(0)), t, use_reentrant=reentrant)

        return checkpoint(lambda t: inner(t.sin() * m.v), x.flip(0), use_reentrant=reentrant)

    x = torch.randn(N, N, N)
    check_silence(Custom(body), lambda m: score(m(x)), N)


@flavours
@pytest.mark.usefixtures("float64")
def test_pending_forwards_recompute_under_their_own_batches(reentrant):
    model = Custom(lambda m, x: checkpoint(BODIES["elementwise"], m, x, use_reentrant=reentrant))
    masks = random_masks(model, ["a", "b"], "units")
    cases = [(torch.randn(n, N, N), some_weights(n, n % 2)) for n in (3, 4, 5)]
    parts = [per_region(model, lambda m, x=x: score(m(x)), masks, w) for x, w in cases]
    totals = []
    with gw.route(model, regions_of(model, masks)) as router:
        for x, weights in cases:
            with router.batch(weights):
                totals.append(score(model(x)).sum())
        with pytest.warns(gw.GradwireWarning, match="no forward"), router.batch({"a": 0, "b": 0}):
            totals[1].backward()
    (totals[0] + totals[2]).backward()
    assert_same(gradients(model), {key: sum(part[key] for part in parts) for key in parts[0]})


@flavours
@pytest.mark.usefixtures("float64")
def test_a_checkpoint_around_the_whole_model(reentrant):
    x = torch.randn(N, N, requires_grad=True)
    check(mlp(), lambda m: score(checkpoint(m, x, use_reentrant=reentrant)), N)


@flavours
@pytest.mark.usefixtures("float64")
def test_weights_as_a_checkpoints_arguments_and_results(reentrant):
    def body(m, x):
        def first(t, v):
            return t * v, (m.w * v).sin(), m.k.detach()

        def second(t, table, constant):
            inner = checkpoint(lambda u: u.cos() + m.s, table, use_reentrant=reentrant)
            return t @ table + inner + constant[0], table

        x, table, constant = checkpoint(first, x, m.v, use_reentrant=reentrant)
        x, table = checkpoint(second, x, table, constant, use_reentrant=reentrant)
        return x * table

    model, x = Custom(body), torch.randn(N, N, N)
    for kind in ("whole", "entries"):
        check(model, lambda m: score(m(x)), N, kind)
        model.zero_grad()
        check_silence(model, lambda m: score(m(x)), N, kind)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name",
    slow_except(
        ["transformers Llama", "timm ViT", "nn.Transformer, time-major"], "transformers Llama"
    ),
)
def test_autocast(name, dtype):
    model, losses, options = ZOO[name]()
    masks, weights = random_masks(model.eval(), ["a", "b"], "units"), some_weights(N, True)
    exact = per_region(copy.deepcopy(model), losses, masks, weights)
    low = torch.autocast(DEVICE, dtype)(losses)
    rounded = per_region(model, low, masks, weights)
    with gw.route(model, regions_of(model, masks), batch_dim=options.get("batch_dim", 0)).batch(
        weights
    ):
        values = low(model)
    values.sum().backward()
    # No further from float32 than plain autocast is, with room for another order of summation.
    for key, found in gradients(model).items():
        allowed = (
            2 * (rounded[key] - exact[key]).norm() + torch.finfo(dtype).eps * exact[key].norm()
        )
        assert (found - exact[key]).norm() <= allowed, key


def test_an_overflow_in_a_taught_example_skips_the_step():
    model, scaler = nn.Linear(N, 1), torch.amp.GradScaler(DEVICE, init_scale=2.0**10)
    router, optimizer = gw.route(model, {"r": gw.REST}), torch.optim.SGD(model.parameters(), 0.1)
    for weights, steps in (([1, 1], False), ([1, 0], True)):
        before = model.bias.item()
        with router.batch({"r": weights}), torch.autocast(DEVICE, torch.float16):
            loss = model(torch.ones(2, N))[:, 0].float() * torch.tensor([1.0, 1e4])
        scaler.scale(loss.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert model.bias.item() == pytest.approx(before - 0.1 * steps)
