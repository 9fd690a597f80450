"""A batch or a silence that cannot take effect says so."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.routing.reference import check_silence, score

SOME = {"r": [True, False, True, False]}


def test_a_batch_around_a_backward_alone_warns():
    model = nn.Linear(3, 2)
    router = gw.route(model, {"r": gw.REST})
    with router.batch({"r": 1}):
        loss = model(torch.randn(4, 3)).sum()
    with pytest.warns(gw.GradwireWarning, match="no forward"), router.batch({"r": 0}):
        loss.backward()
    with router.batch({"r": 1}), torch.no_grad():  # warnings are errors here
        model(torch.randn(4, 3))


def test_silence_refuses_a_forward_in_another_thread():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    whole, router = model(x).detach(), gw.route(model, {"r": gw.REST})
    forward = torch.no_grad()(model.__call__)

    def unrouted():
        with router.unrouted():
            return forward(x)

    with ThreadPoolExecutor(1) as pool:
        with router.batch(silence=SOME):
            assert not forward(x)[0].any()
            with pytest.raises(gw.RoutingError, match="another thread"):
                pool.submit(forward, x).result()
            assert torch.equal(pool.submit(unrouted).result(), whole)
        assert torch.equal(pool.submit(forward, x).result(), whole)


def int8():
    bnb = pytest.importorskip("bitsandbytes")
    return bnb.nn.Linear8bitLt(64, 4, bias=False, has_fp16_weights=False).to("cpu")


def offloaded():
    return pytest.importorskip("accelerate").cpu_offload(nn.Linear(64, 4), execution_device="cpu")


def packed_in_a_buffer():
    layer = nn.Linear(64, 4)
    layer.register_buffer("qweight", torch.zeros(4, 8, dtype=torch.int32))
    return layer


@pytest.mark.parametrize("layer", [int8, offloaded, packed_in_a_buffer])
@pytest.mark.cpu
def test_silence_refuses_weights_that_it_cannot_reach(layer):
    model = nn.Sequential(layer()).requires_grad_(False)
    with gw.route(model, {"r": "0"}) as router:
        with (
            pytest.raises(gw.GradwireError, match=r"quantized|offloaded"),
            router.batch(silence=SOME),
        ):
            pass
        model(torch.randn(4, 64))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0], None


class FusedLinear(nn.Linear):
    def forward(self, x):
        return Fused.apply(x, self.weight)


def test_silence_reaches_the_forward_of_a_custom_function_but_refuses_its_backward():
    model = nn.Sequential(nn.Linear(3, 3), FusedLinear(3, 2).requires_grad_(False))
    x = torch.randn(4, 3)
    expected = model(x).detach() * ~torch.tensor(SOME["r"])[:, None]
    router = gw.route(model, {"r": "1"})
    with router.batch(silence=SOME), torch.no_grad():
        torch.testing.assert_close(model(x), expected)
    with pytest.raises(gw.RoutingError, match="silenced inside"), router.batch(silence=SOME):
        model(x)


@pytest.mark.parametrize("records", [False, True])
def test_batch_statistics_do_not_mix_silenced_examples_with_others(records):
    norms = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    model, x = nn.Sequential(norms[0], nn.Linear(3, 3), norms[1]), torch.randn(4, 3)
    router = gw.route(model, {"r": gw.out_features("1", [0])}, allow_mixing=True)
    with torch.set_grad_enabled(records):
        with (
            pytest.raises(gw.RoutingError, match=r"'2' .* mix silenced examples"),
            router.batch({"r": 1}, silence=SOME),
        ):
            model(x)
        assert not norms[1].running_mean.any()
        with router.batch({"r": 1}, silence={"r": True}):
            assert not model(x)[:, 0].any()
        norms[1].eval()
        with router.batch({"r": 1}, silence=SOME):
            assert torch.equal(model(x), model(x))


@pytest.mark.parametrize("how", ["no_grad", "frozen"])
def test_silence_on_a_further_input_needs_no_gradient(how):
    class Timed(nn.Module):
        def __init__(self):
            super().__init__()
            self.x, self.t = nn.Linear(3, 3), nn.Linear(1, 3)

        def forward(self, x, t):
            return self.x(x) + self.t(t)

    model, x, t = Timed().double(), torch.randn(4, 3).double(), torch.randn(4, 1).double()
    expected = model.x(x) + model.t(t) * ~torch.tensor(SOME["r"])[:, None]
    model.requires_grad_(how != "frozen")
    with (
        gw.route(model, {"r": "t"}) as router,
        torch.set_grad_enabled(how != "no_grad"),
        router.batch({"r": 1}, silence=SOME),
    ):
        torch.testing.assert_close(model(x, t), expected)
    check_silence(model.requires_grad_(), lambda m: score(m(x, t)), 4)
