"""A router remembers what each call did. Later steps must be as exact as the first."""

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.routing.custom_models import BODIES, LAYERS, Custom, N
from tests.routing.reference import (
    assert_same,
    gradients,
    per_region,
    random_masks,
    regions_of,
    score,
    some_weights,
    with_silence,
)

pytestmark = pytest.mark.usefixtures("float64")


def routed_step(router, model, losses, weights, silence=None):
    model.zero_grad()
    torch.manual_seed(1)
    with router.batch(weights, silence=silence):
        values = losses(model)
    values.sum().backward()
    return gradients(model)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*BODIES, *LAYERS])
def test_new_inputs_weights_and_silence_in_each_step(name):
    model = Custom(BODIES[name]) if name in BODIES else LAYERS[name][0]()
    masks, cases = random_masks(model, ["a", "b"], "units"), []
    for real, silent in ((True, None), (False, None), (True, [0, 1, 0, 0]), (True, [0, 0, 1, 1])):
        x = torch.randn(N, N, *[N] * (1 if name in BODIES else LAYERS[name][1]))

        def losses(m, x=x):
            out = m(x)
            return score(out[0] if isinstance(out, tuple) else out)

        weights = some_weights(N, real)
        silence = None if silent is None else {"a": torch.tensor(silent).bool()}
        if silence is None:
            expected = per_region(model, losses, masks, weights)
        else:
            expected = with_silence(model, losses, masks, weights, silence)[0]
        cases.append((losses, weights, silence, expected))
    router = gw.route(model, regions_of(model, masks))
    for *step, expected in cases:
        assert_same(routed_step(router, model, *step), expected)


def test_an_index_with_other_values_is_followed_anew():
    class Shuffled(nn.Linear):
        def forward(self, x, order):
            return super().forward(x[order.long()])[order.argsort()]

    model, x, masks = Shuffled(N, N), torch.randn(N, N), {"a": {"weight": torch.tensor(True)}}
    weights = {"a": some_weights(N, True)["a"]}
    orders = [gw.mark_examples(torch.tensor(o), None) for o in ([0, 1, 2, 3], [2, 0, 3, 1])]
    expected = per_region(model, lambda m: score(m(x, orders[0])), masks, weights)
    router = gw.route(model, {"a": "weight"})
    for order in orders:
        assert_same(
            routed_step(router, model, lambda m, o=order: score(m(x, o)), weights), expected
        )


def test_freezing_between_two_forwards_of_one_batch():
    model, x = nn.Linear(N, 1), torch.randn(N, N, requires_grad=True)
    with gw.route(model, {"all": gw.REST}).batch({"all": [1, 0, 0, 1]}):
        loss = model(x).sum() + model(x).sum()
        loss = loss + model.requires_grad_(False)(x).sum()
        loss = loss + model.requires_grad_(True)(x).sum()
    loss.backward()
    assert model.bias.grad.item() == 6


def test_mixing_is_refused_in_every_step():
    model = Custom(lambda m, x: x - x.mean(0))
    router = gw.route(model, {"r": "first"})
    for _ in range(3):
        with pytest.raises(gw.RoutingError, match="mean"), router.batch({"r": [1, 0, 0, 1]}):
            model(torch.randn(N, N, N))


@pytest.mark.parametrize("width", [4, 200])
@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("kind", ["units", "entries", "cross"])
def test_small_and_large_layers_agree_with_autograd(kind, count, width):
    model = nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))
    x, names = torch.randn(8, 12, width), [str(n) for n in range(count)]
    masks = random_masks(model, names, kind)
    if kind == "cross":
        rows, columns = torch.rand(2 * width, 1) < 0.3, torch.rand(width) < 0.3
        masks = {"0": {"0.weight": rows | columns}, "1": {"0.weight": ~(rows | columns)}}
    weights = {name: (torch.rand(8) < 0.6) * torch.randn(8) for name in masks}
    weights["0"] = torch.arange(8) % 3 == 1
    silence = {"0": torch.arange(8) > 3}
    expected = with_silence(model, lambda m: score(m(x)), masks, weights, silence)[0]
    router = gw.route(model, regions_of(model, masks))
    for _ in range(2):
        assert_same(routed_step(router, model, lambda m: score(m(x)), weights, silence), expected)
