"""The five laws, for routing."""

import copy
import gc
import io
import math
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import gradwire as gw
from tests.routing.custom_models import BODIES, LAYERS, Custom, N
from tests.routing.reference import (
    assert_same,
    gradients,
    mlp,
    per_region,
    plain_gradients,
    random_masks,
    regions_of,
    score,
    some_weights,
)
from tests.routing.zoo import ZOO

pytestmark = pytest.mark.usefixtures("float64")
KEEP = torch.tensor([True, False, True, True])


def test_right_or_refused_a_penalty_cannot_slip_past():
    model, x = mlp(), torch.randn(N, N)
    router = gw.route(model, {"head": "3"})
    with router.batch({"head": KEEP}):
        loss = model(x).sum()
    with pytest.raises(gw.RoutingError, match=r"'3\.weight'.*unrouted"):
        (loss + model[3].weight.square().sum()).backward()


def test_invisible_when_every_weight_is_one():
    model, losses, _ = ZOO["transformers GPT-2"]()
    expected = plain_gradients(model, losses, 1.0)
    torch.manual_seed(1)
    plain, keys, parameters = losses(model), list(model.state_dict()), list(model.parameters())
    kinds = [type(m) for m in model.modules()]
    router = gw.route(model, {"units": gw.hidden_units("**.mlp", [0, 5]), "rest": gw.REST})
    torch.manual_seed(1)
    with router.batch({"units": 1, "rest": torch.ones(N)}):
        routed = losses(model)
    routed.sum().backward()
    torch.testing.assert_close(routed, plain, rtol=1e-12, atol=0)
    assert_same(gradients(model), expected)
    assert type(routed) is torch.Tensor and vars(routed) == {}
    assert list(model.state_dict()) == keys and [type(m) for m in model.modules()] == kinds
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_invisible_no_trace_after_removal():
    model, x = mlp(), torch.randn(N, N)
    before = [dict(vars(m)) for m in model.modules()]
    with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": KEEP}):
        model(x).sum().backward()
    router.remove()
    assert [dict(vars(m)) for m in model.modules()] == before
    assert not any(vars(t) or t._backward_hooks for t in (x, *model.parameters()))
    model.zero_grad()
    model(x).sum().backward()
    assert model[3].bias.grad.tolist() == [N] * N


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved])
def test_invisible_copies_are_plain(duplicate, inside):
    model, x = mlp(), torch.randn(N, N)
    router = gw.route(model, {"all": gw.REST})
    with pytest.warns(gw.GradwireWarning, match="no forward"), router.batch({"all": 0}):
        twin = duplicate(model) if inside else None
    twin = twin or duplicate(model)
    twin(x).sum().backward()
    assert twin[3].bias.grad.tolist() == [N] * N
    with pytest.warns(gw.GradwireWarning, match="no forward"), router.batch({"all": 0}):
        twin(x).sum().backward()  # as a teacher's or an average's
    assert twin[3].bias.grad.tolist() == [2 * N] * N


def test_invisible_inference_keeps_the_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        plain = model(x, src_key_padding_mask=padding)
        router = gw.route(model, {"all": gw.REST})
        assert torch.equal(model(x, src_key_padding_mask=padding), plain)
        with router.batch({"all": 1}):
            assert torch.equal(model(x, src_key_padding_mask=padding), plain)


def test_the_forward_decides():
    model, first, second = mlp(), torch.randn(N, N), torch.randn(3, N)
    masks = random_masks(model, ["a", "b"], "units")
    cases = [(first, some_weights(N, True)), (second, some_weights(3, False))]
    parts = [per_region(model, lambda m, x=x: score(m(x)), masks, w) for x, w in cases]
    total = 0
    with gw.route(model, regions_of(model, masks)) as router:
        for x, weights in cases:
            with router.batch(weights):
                total = total + score(model(x)).sum()
            weights["a"].zero_()
    total.backward(retain_graph=True)
    total.backward()
    assert_same(gradients(model), {key: 2 * (parts[0][key] + parts[1][key]) for key in parts[0]})


def test_the_forward_decides_in_each_thread():
    model, x = mlp(), torch.randn(N, N)
    masks, cases = random_masks(model, ["a", "b"], "units"), [some_weights(N, r) for r in (0, 1)]
    expected = [per_region(model, lambda m: score(m(x)), masks, weights) for weights in cases]
    router, halfway, found = gw.route(model, regions_of(model, masks)), threading.Barrier(2), {}
    model[1].register_forward_hook(lambda *_: (halfway.wait(20), None)[1])

    def work(n):
        with router.batch(cases[n]):
            total = score(model(x)).sum()
        grads = torch.autograd.grad(total, list(model.parameters()))
        found[n] = dict(zip(expected[n], grads, strict=True))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n in range(2):
        assert_same(found[n], expected[n])


def _poisoned(model, x, regions, weights):
    """Return the gradients with example 1 as it is, as noise, and as NaN."""
    found = []
    with gw.route(model, regions) as router:
        for value in (x[1].clone(), 100 * torch.randn_like(x[1]), math.nan):
            x[1] = value
            model.zero_grad()
            torch.manual_seed(1)
            with router.batch(weights):
                out = model(x)
            score(out[0] if isinstance(out, tuple) else out).sum().backward()
            found.append(gradients(model))
    return found


SHAPED_BY_DATA = ("experts", "mask token")


@pytest.mark.parametrize("name", [*(n for n in BODIES if n not in SHAPED_BY_DATA), *LAYERS])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_excluded_means_excluded(name):
    model = Custom(BODIES[name]) if name in BODIES else LAYERS[name][0]()
    x = torch.randn(N, N, *[N] * (1 if name in BODIES else LAYERS[name][1]))
    regions = regions_of(model, random_masks(model, ["a", "b"], "units"))
    clean, *others = _poisoned(model, x, regions, {"a": KEEP, "b": KEEP * -0.3})
    for other in others:
        assert all(torch.equal(other[key], clean[key]) for key in clean)


@pytest.mark.parametrize("kind", ["units", "entries"])
def test_excluded_from_one_of_many_regions(kind):
    model, x, names = mlp(), torch.randn(N, N), list("abcdefg")
    model[0], model[1], model[3] = nn.Linear(N, 60), nn.LayerNorm(60), nn.Linear(60, N)
    masks = random_masks(model, names, kind)
    weights = {name: torch.randn(N) * (KEEP | (name != "a")) for name in names}
    expected = per_region(model, lambda m: score(m(x)), masks, weights)
    clean, _, broken = _poisoned(model, x, regions_of(model, masks), weights)
    assert_same(clean, expected)
    for key, mask in masks["a"].items():
        assert torch.equal(broken[key][mask], clean[key][mask])
        assert broken[key][~mask].isnan().all()


def test_excluded_in_bfloat16_is_exactly_zero():
    model, x = nn.Linear(32, 32).bfloat16(), torch.randn(64, 32).bfloat16()
    keep = torch.arange(64) % 3 == 0
    x[keep] = 0
    with gw.route(model, {"w": "weight"}).batch({"w": keep}):
        model(x).square().sum().backward()
    assert not model.weight.grad.any()


def test_pay_for_the_selected_rows_only():
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(8, 8)), torch.randn(8, 4, 8)

    def flops(forward):
        with FlopCounterMode(display=False) as counter:
            forward().sum().backward()
        return counter.get_total_flops()

    plain, weight_gradients = flops(lambda: model(x)), 2 * x.numel() * (4 + 8)
    with gw.route(model, {"all": gw.REST}).batch({"all": torch.arange(8) % 4 == 0}):
        assert flops(lambda: model(x)) == plain - weight_gradients * 3 // 4


def test_pay_no_reading_of_activations_in_any_layer():
    """On a device, reading a value is a wait. The meta device has no values to read."""
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Embedding(9, N), mlp(), mlp()), torch.zeros(N, N).long()
    regions = {"units": gw.out_features("1.0", [0, 2]), "rest": gw.REST}
    weights = {"units": gw.per_token(torch.rand(N, N)), "rest": KEEP}
    with gw.route(model, regions).batch(weights, silence={"units": ~KEEP}):
        model(x).sum().backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())


def test_pay_nothing_outlives_its_backward():
    model, seen = Custom(BODIES["elementwise"]), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            # An expanded parameter has that shape too, on the parameter's memory.
            if isinstance(out, torch.Tensor) and out.shape == (7, N, N) and out.is_contiguous():
                seen.append(weakref.ref(out.untyped_storage()))
            return out

    router = gw.route(model, regions_of(model, random_masks(model, ["a", "b"], "units")))
    gc.disable()
    try:
        with router.batch(some_weights(7, True), silence={"a": torch.arange(7) > 3}), Spy():
            loss = F.softplus(model(torch.randn(7, N, N))).sum()
        loss.backward()
        assert len(seen) > 5 and not any(ref() for ref in seen)
    finally:
        gc.enable()
