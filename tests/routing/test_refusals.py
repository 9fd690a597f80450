"""Where examples are mixed or lost: an error that names the op and the parameter."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.routing.custom_models import Custom, N
from tests.routing.reference import assert_same, check, gradients, mlp, plain_gradients, score

pytestmark = pytest.mark.usefixtures("float64")
W = torch.tensor([1.0, 0.0, 0.5, -2.0])


def refused(model, x, message, regions=gw.REST):
    with gw.route(model, {"r": regions}) as router, pytest.raises(gw.RoutingError, match=message):
        with router.batch({"r": W}):
            loss = score(model(x)).sum()
        loss.backward()


MIXING = {
    "mean": lambda m, x: x - x.mean(0),
    "softmax": lambda m, x: x.softmax(0),
    "cumsum": lambda m, x: x.cumsum(0),
    "add": lambda m, x: x + x.flip(0),
    "mul": lambda m, x: x * x.transpose(0, 1),
    "linear": lambda m, x: F.linear(x.transpose(0, 2), m.w),
    "scaled_dot_product_attention": lambda m, x: F.scaled_dot_product_attention(
        *[x.transpose(0, 1)] * 3
    ).transpose(0, 1),
}


@pytest.mark.parametrize("region", ["first", "last"])
@pytest.mark.parametrize("op", MIXING)
def test_mixing_before_or_after_a_parameter(op, region):
    # Mixing matters only if a routed gradient passes through it, so "first.bias" is routed too.
    regions = ["first.bias", region]
    message = f"'{region}.weight'.*{op}"
    refused(Custom(MIXING[op]), torch.randn(N, N, N), message, regions)


def _opaque(x):
    return torch._neg_view(x).neg()


@pytest.mark.cpu
def test_an_unknown_op_and_the_mark_that_gets_past_it():
    x = torch.randn(N, N, N)
    refused(Custom(lambda m, x: _opaque(x)), x, r"'last\.weight'.*_neg_view.*mark_examples")
    marked = Custom(lambda m, x: gw.mark_examples(_opaque(x).transpose(0, 1), 1).transpose(0, 1))
    check(marked, lambda m: score(m(x)), N)


@pytest.mark.parametrize(
    "unseen", [torch.vmap(lambda t: t.flip(0), 1, 1), lambda t: t.as_subclass(torch.Tensor).flip(0)]
)
def test_code_that_no_mode_sees(unseen):
    model = Custom(lambda m, x: x + unseen(x))
    refused(model, torch.randn(N, N, N), r"'first\.weight'.*could not follow", "first")


def test_examples_written_into_a_view_of_a_weight():
    model = Custom(lambda m, x: m.v.repeat(N, N, 1)[:, 1:].add_(x[:, 1:]))
    refused(model, torch.randn(N, N, N), "'v'.*out of place")


def test_silence_needs_examples_unless_all_agree():
    class Generator(nn.Linear):
        def forward(self, count, mark=False):
            noise = torch.ones(count, N)
            return super().forward(gw.mark_examples(noise, 0) if mark else noise)

    model, some = Generator(N, N), torch.tensor([True, False, True, False])
    router = gw.route(model, {"r": "weight"})
    with torch.no_grad():
        with router.batch({"r": 1}, silence={"r": True}):
            assert torch.equal(model(N), model.bias.expand(N, N))
        with pytest.raises(gw.RoutingError, match=r"silenced parameter 'weight'.*mark_examples"):  # noqa: SIM117
            with router.batch({"r": 1}, silence={"r": some}):
                model(N)
        with router.batch({"r": 1}, silence={"r": some}):
            assert torch.equal((model(N, True) == model.bias).all(1), some)


def test_reading_a_number_from_a_partly_silenced_weight():
    model = Custom(lambda m, x: x * m.s.item())
    batch = gw.route(model, {"r": "s"}).batch({"r": 1}, silence={"r": W > 0})
    with pytest.raises(gw.RoutingError, match=r"'s'.*item"), batch:
        model(torch.randn(N, N, N))


@pytest.mark.cpu
def test_examples_that_went_through_numpy():
    class Preprocessing(nn.Linear):
        mark = False

        def forward(self, x):
            x = torch.from_numpy(x.numpy().copy())
            return super().forward(gw.mark_examples(x, 0) if self.mark else x)

    model, x = Preprocessing(N, N), torch.randn(N, N)
    refused(model, x, "'weight'.*mark_examples")
    model.mark = True
    check(model, lambda m: score(m(x)), N)


def test_a_first_input_without_examples():
    class Graph(nn.Linear):
        def forward(self, adjacency, x):
            return super().forward(adjacency @ x)

    model, x = Graph(N, N), torch.randn(N, N, N)
    adjacency = gw.mark_examples(torch.randn(N, N), None)
    check(model, lambda m: score(m(adjacency, x)), N)


def test_a_second_input_that_never_meets_the_first():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = mlp(), mlp()

        def forward(self, a, b):
            return self.left(a), self.right(b)

    model, (a, b) = Towers(), torch.randn(2, N, 3, N)
    with gw.route(model, {"r": gw.REST}) as router:
        with router.batch({"r": W}):
            left, right = model(a, b)
        with pytest.raises(gw.RoutingError, match=r"args\[1\].*mark_examples"):
            (left.sum() + right.sum()).backward()
        silent = router.batch({"r": 1}, silence={"r": W > 0})
        with pytest.raises(gw.RoutingError, match=r"args\[1\]"), torch.no_grad(), silent:
            model(a, b)
    gw.mark_examples(b, 0)
    check(model, lambda m: sum(map(score, m(a, b))), N)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, (grad * x).sum_to_size(w.shape)


@pytest.mark.parametrize("weight", [lambda m: m.v, lambda m: m.v * 2])
def test_a_custom_function_that_uses_a_parameter(weight):
    model, x = Custom(lambda m, x: Product.apply(x, weight(m))), torch.randn(N, N, N)
    refused(model, x, "'v'.*Product.*mark_examples")
    expected = plain_gradients(model, lambda m: score(m(x)), 1.0)
    with gw.route(model, {"r": gw.REST}).unrouted():
        score(model(x)).sum().backward()
    assert_same(gradients(model), expected)


def test_a_custom_function_of_activations():
    x = torch.randn(N, N, N)
    check(Custom(lambda m, x: Product.apply(x, x.cos())), lambda m: score(m(x)), N)


def test_a_second_derivative_is_refused_and_works_unrouted():
    model, x = mlp(), torch.randn(N, N, requires_grad=True)

    def penalty(m):
        return torch.autograd.grad(score(m(x)).sum(), x, create_graph=True)[0].square().sum(1)

    expected = plain_gradients(model, penalty, 1.0)
    router = gw.route(model, {"r": gw.REST})
    with pytest.raises(gw.RoutingError, match="create_graph"), router.batch({"r": W}):
        penalty(model)
    with router.unrouted():
        penalty(model).sum().backward()
    assert_same(gradients(model), expected)


def test_function_transforms():
    model = mlp()
    batch = gw.route(model, {"r": gw.REST}).batch({"r": W})
    with pytest.raises(gw.RoutingError, match="vmap"), batch:
        torch.func.vmap(model)(torch.randn(N, N))
