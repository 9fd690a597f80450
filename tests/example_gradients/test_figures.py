"""Projections, weights, and figures at the edges of the number range."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.example_gradients import reference as r
from tests.routing.custom_models import BODIES, Custom
from tests.routing.reference import assert_same, mlp, score
from tests.support import DEVICE, gradients

PINNED = [-38.66366951, 77.81756899, -103.8001955, 240.4589551, 9.265983987]


def test_the_map_of_stored_projections_never_changes():
    """One parameter of each kind: a large matrix, a large kernel, a small matrix and vectors."""
    layers = nn.Conv1d(150, 150, 3), nn.Flatten(), nn.Linear(150, 440), nn.Linear(440, 2)
    model = nn.Sequential(*layers).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).double().sin().view_as(parameter) / 9)
    x = torch.arange(900).double().cos().view(2, 150, 3)
    found = r.run(gw.per_example(model), lambda m: score(m(x)), project=5, seed=1).projections
    r.close(found, r.projections(r.by_example(model, lambda m: score(m(x))), 5, 1))
    r.close(found[0], torch.tensor(PINNED, dtype=torch.float64), 1e-7)


def test_projections_keep_norms_and_cosines():
    model = nn.Sequential(*[m for _ in range(6) for m in (nn.Linear(300, 300), nn.LayerNorm(300))])
    x = torch.randn(6, 16, 300) + torch.randn(300)
    vectors = r.flat(r.by_example(model, lambda m: score(m(x))))
    found = r.run(gw.per_example(model), lambda m: score(m(x)), project=4096).projections
    torch.testing.assert_close(found.norm(dim=1), vectors.norm(dim=1), rtol=0.1, atol=0)
    cosines = [torch.cosine_similarity(v[None], v[:, None], -1) for v in (found, vectors)]
    torch.testing.assert_close(*cosines, rtol=0, atol=0.1)


def test_a_projection_does_not_depend_on_the_batch(float64, method):
    model, x = mlp(), torch.randn(5, 3, 4)
    stacks, probe = r.by_example(model, lambda m: score(m(x))), gw.per_example(model)
    for rows, seed in [(slice(0, 2), 0), (slice(1, 5), 1), (slice(4, 5), 0)]:
        each = r.run(probe, lambda m, rows=rows: score(m(x[rows])), project=12, seed=seed)
        r.close(each.projections, r.projections(stacks, 12, seed)[rows])


def check_complex_projections(width):
    model = nn.Linear(width, width, dtype=torch.complex128)
    x = torch.randn(3, 2, width, dtype=torch.complex128)

    def losses(m):
        return m(x).abs().sum((1, 2))

    found = r.run(gw.per_example(model), losses, project=6).projections
    r.close(found, r.projections(r.by_example(model, losses), 6))


def test_a_complex_entry_is_projected_as_two_real_ones(method):
    check_complex_projections(200)


def test_complex_entries_in_a_count_sketch():
    check_complex_projections(3)  # without `method`, which turns the sketch off


def test_documents_of_very_different_lengths(float64, method):
    model, x = mlp(), torch.randn(1, 40, 4)
    owners = torch.arange(40).clamp(max=9)[None]

    def losses(m):
        rows = m(gw.mark_examples(x.clone(), 0, owners=owners)).sin().sum(2)
        return torch.stack([rows[owners == n].sum() for n in range(10)])

    r.check(model, losses)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e19), (torch.float64, 1e200)])
@pytest.mark.parametrize("gram", [False, True])
def test_norms_whose_squares_overflow(dtype, size, gram, method):
    model = nn.Linear(2, 4, dtype=dtype)
    x = torch.tensor([[3 * size, 4 * size], [2, 2]], dtype=dtype)
    each = r.run(gw.per_example(model), lambda m: m(x), clip=1.0, gram=gram)
    torch.testing.assert_close(each.norms, x.new_tensor([10 * size, 6]))
    torch.testing.assert_close(model.weight.grad[0], x.new_tensor([0.3, 0.4]) + 1 / 3)


@pytest.mark.parametrize("how", ["weigh", "combine"])
@pytest.mark.parametrize("name", ["mlp", "one at a time", *list(BODIES)[1::9]])
def test_a_zero_weight_drops_nan(how, name, float64):
    model, x = Custom(BODIES[name]) if name in BODIES else mlp(), torch.randn(4, 4, 4)
    expected = {n: s[1:].sum(0) for n, s in r.by_example(model, lambda m: score(m(x))).items()}
    x[0] = torch.nan
    weights = {
        "weigh": lambda each: each.norms.isfinite(),
        "combine": lambda g: g.diag().isfinite(),
    }

    def losses(m):
        if name != "one at a time":
            return score(m(x))
        rows = [gw.mark_examples(x[[n]], 0, owners=torch.tensor([n])) for n in range(4)]
        return torch.cat([score(m(row)) for row in rows])

    r.run(gw.per_example(model), losses, **{how: weights[how]})
    assert_same(gradients(model), expected)


def test_a_zero_weight_does_not_hide_an_overflow_from_the_scaler():
    model, x, scaler = mlp(), torch.randn(3, 4), torch.amp.GradScaler(DEVICE)
    with gw.per_example(model).batch(weigh=lambda each: each.norms.isfinite()):
        scaler.scale((model(x).sum(1) * torch.tensor([1, 1e38, 1])).sum()).backward()
    assert model[0].weight.grad.isnan().all()


@pytest.mark.parametrize("size", [1, 3])
def test_figures_share_no_memory(size, method):
    model, x = nn.Linear(2, 2, bias=False), torch.randn(size, 1, 2)
    options = {"token_dots": True, "gram": True, "keep": True, "squares": True, "project": 4}
    each = r.run(gw.per_example(model), lambda m: m(x), dot=r.direction(model), **options)
    tensors = [each.norms, each.dots, each.token_dots, each.gram, each.projections]
    dicts = each.parameter_norms, each.parameter_grams, each.gradients, each.squares
    tensors += [own["weight"] for own in dicts] + [model.weight.grad]
    for first, second in itertools.combinations(tensors, 2):
        assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_token_dots_in_several_directions(float64):
    model, x = nn.Linear(4, 2), torch.randn(3, 5, 4)
    dots = [r.direction(model), {"bias": torch.ones(2)}]
    each = r.run(gw.per_example(model), lambda m: m(x), dot=dots, token_dots=True)
    first = (x @ dots[0]["weight"].T + dots[0]["bias"]).sum(2)
    r.close(each.token_dots, torch.stack([first, torch.full_like(first, 2)], 2))
    r.close(each.dots, torch.stack([first.sum(1), torch.full((3,), 10.0)], 1))


def test_figures_are_free_of_the_loss_scale_and_the_loss_factor(float64, method):
    model, x, scaler = mlp(), torch.randn(4, 3, 4), torch.amp.GradScaler(DEVICE, 64)
    stacks = r.by_example(model, lambda m: score(m(x)))
    norms = r.flat(stacks).norm(dim=1)
    with gw.per_example(model).batch(clip=0.5, squares=True, project=6) as each:
        each.loss_factor = -1 / 4
        scaler.scale(-score(model(x)).mean()).backward()
    r.close(each.projections, r.projections(stacks, 6))
    assert_same(each.squares, r.squares(stacks))
    weights = (0.5 / norms).clamp(max=1) * -64 / 4
    assert_same(gradients(model), {n: torch.tensordot(weights, s, 1) for n, s in stacks.items()})


def test_scoring_leaves_grad_alone(float64, method):
    model, x = Custom(lambda m, x: x @ m.w.T + m.v), torch.randn(4, 4, 4)
    stacks = r.by_example(model, lambda m: score(m(x)))
    each = r.run(gw.per_example(model), lambda m: score(m(x)), project=8, grad=False)
    r.close(each.projections, r.projections(stacks, 8))
    r.close(each.norms, r.flat(stacks).norm(dim=1))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_scored_batch_and_a_trained_one_in_one_backward(float64):
    model, x = Custom(lambda m, x: x @ m.w.T), torch.randn(2, 4, 4, 4)
    stacks, probe, loss = r.by_example(model, lambda m: score(m(x[1]))), gw.per_example(model), 0
    for rows, grad in zip(x, (False, True), strict=True):
        with probe.batch(grad=grad):
            loss = loss + score(model(rows)).sum()
    loss.backward()
    assert_same(gradients(model), {name: stack.sum(0) for name, stack in stacks.items()})


@pytest.mark.cpu  # a device's autograd thread lets go of a backward's state in its own time
def test_figures_go_with_their_batch_without_the_garbage_collector():
    probe = gw.per_example(mlp())
    gc.disable()
    try:
        each = r.run(probe, lambda m: m(torch.randn(3, 4)), squares=True)
        reference = weakref.ref(each.squares["0.weight"])
        del each
        assert reference() is None
    finally:
        gc.enable()
