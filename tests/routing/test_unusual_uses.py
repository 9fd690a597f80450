"""Layouts, dtypes and training loops that plain PyTorch runs, and routing runs alike."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.routing.reference import assert_same, check, plain_gradients, score
from tests.support import gradients


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.LayerNorm(3)
        self.body = body
        self.double()

    def forward(self, x):
        return self.body(self, x)


def data(*shape):
    return torch.randn(*shape or (4, 3), dtype=torch.float64)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", ["whole", "units", "entries"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "body",
    [lambda m, x: m.a(x), lambda m, x: x @ m.a.weight, lambda m, x: torch.sparse.mm(x, m.a.weight)],
)
def test_sparse_inputs(body, layout, kind):
    x = data().relu().to_sparse(layout=layout)
    check(Custom(lambda m, x: m.b(body(m, x).tanh())), lambda m: score(m(x)), 4, kind)


@pytest.mark.parametrize("kind", ["whole", "units"])
@pytest.mark.parametrize(
    "body",
    [lambda m, x: m.b(m.a(x).relu()), lambda m, x: m.b(x + m.norm(m.a(x)))],
)
def test_jagged_inputs(body, kind):
    x = torch.nested.nested_tensor([data(n, 3) for n in (2, 4, 1, 3)], layout=torch.jagged)

    def losses(model):
        return torch.stack([piece.sin().sum() for piece in model(x).unbind()])

    check(Custom(body), losses, 4, kind)


@pytest.mark.parametrize("region", ["", gw.entries("weight", torch.arange(18).view(6, 3) % 4 == 0)])
def test_a_sparse_bag_gets_a_sparse_gradient_without_the_excluded_rows(region):
    model, ids = nn.EmbeddingBag(6, 3, sparse=True), torch.tensor([[0, 1], [2, 3], [1, 4]])
    weights = torch.tensor([1.0, 0, 2])
    (score(model(ids)) * weights).sum().backward()
    expected, model.weight.grad = model.weight.grad.to_dense(), None
    with gw.route(model, {"a": region, "b": gw.REST}).batch({"a": weights, "b": weights}):
        score(model(ids)).sum().backward()
    assert model.weight.grad.coalesce().indices().tolist() == [[0, 1, 4]]
    torch.testing.assert_close(model.weight.grad.to_dense(), expected)


@pytest.mark.parametrize("weights", [[0, 1.0, 0, 2], [0, 0, 0, 0], 0])
@pytest.mark.parametrize(
    "op",
    [
        lambda h, p: F.binary_cross_entropy(h.sigmoid(), p[0].expand_as(h), reduction="none"),
        lambda h, p: torch.linalg.solve(h[:, :, None] * h[:, None] + torch.eye(3), p).sum(1),
        lambda h, p: torch.cdist(h[:, None], p)[:, 0],
    ],
)
def test_an_op_is_run_again_where_it_has_a_derivative(op, weights):
    model, x = Custom(lambda m, x: op(m.a(x), m.b.weight.sigmoid())), data()
    expected = plain_gradients(model, lambda m: score(m(x)), weights)
    with gw.route(model, {"all": gw.REST}).batch({"all": weights}):
        score(model(x)).sum().backward()
    torch.testing.assert_close(gradients(model), expected)


def test_an_empty_batch_teaches_nothing():
    model = Custom(lambda m, x: m.norm(m.a(x)) * m.b.bias + m.b.weight[0])
    with gw.route(model, {"all": gw.REST}).batch({"all": torch.ones(0)}):
        model(data(0, 3)).sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_a_routed_bias_does_not_save_the_input():
    def body(model, x):
        h = model.a(x)
        h += model.b(h)
        return h

    model, x = Custom(body), data()
    model.b.weight.requires_grad_(False)
    check(model, lambda m: score(m(x)), 4)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs Tensor.grad_dtype")
def test_gradients_have_their_parameters_grad_dtype():
    model = Custom(lambda m, x: m.a(x) * m.b.bias + m.b.weight.sum(0)).bfloat16()
    x, weights = data().bfloat16(), torch.tensor([1.0, 0, 2, 1])
    with gw.route(model, {"all": gw.REST}) as router:
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float32
        with router.batch({"all": weights}):
            model(x).sum().backward()
        found = gradients(model)
    assert model.a.weight.grad.dtype == model.b.bias.grad.dtype == torch.float32
    assert_same(found, plain_gradients(model, lambda m: m(x).sum(1), weights), 0.03)


STEPPED = {
    "linear": lambda m, h: m.b(h),
    "tokens": lambda m, h: m.b(h[:, None].expand(4, 2, 3)).sum(1),
    "norm": lambda m, h: m.norm(h),
    "broadcast": lambda m, h: h * m.b.bias,
    "recomputed": lambda m, h: torch.einsum("bi,ij->bj", h, m.b.weight),
    "derived": lambda m, h: h @ (m.b.weight * m.norm.weight * m.a.bias),
    "used twice": lambda m, h: m.b(m.b(h).tanh()),
}


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_may_step_inside_the_backward(name, fused):
    def train(routed):
        torch.manual_seed(0)
        model, x = Custom(lambda m, x: STEPPED[name](m, m.a(x).tanh())), data()
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], lr=0.5, fused=fused)
            parameter.register_post_accumulate_grad_hook(
                lambda _, o=optimizer: o.step() or o.zero_grad()
            )
        regions = {"b": "b", "norm": "norm"}
        router = gw.route(model, regions) if routed else None
        for _ in range(2):
            with (
                router.batch(dict.fromkeys(regions, [1] * 4))
                if routed
                else contextlib.nullcontext()
            ):
                loss = score(model(x)).sum()
            loss.backward()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False))


def with_table(model, x):
    model.table = model.b(torch.eye(3, dtype=x.dtype))
    model.row = model.table[1]
    model.hidden = model.a(x + model.row) * model.table.tanh().sum(0)
    return model.norm(model.hidden)


@pytest.mark.parametrize("inside", [False, True])
def test_autograd_grad_of_a_tensor_made_from_parameters_is_whole(inside):
    model, x, weights = Custom(with_table), data(), torch.tensor([1.0, 0, 2, 0])

    def ask(loss, names=("table", "row", "hidden")):
        return torch.autograd.grad(loss, [*(getattr(model, n) for n in names), model.b.weight])

    expected = (*ask(score(model(x)).sum())[:3], ask(score(model(x)) @ weights.double())[3])
    with gw.route(model, {"a": gw.out_features("b", [0]), "b": gw.REST}) as router:
        with router.batch({"a": weights, "b": weights}):
            loss = score(model(x)).sum()
            found = ask(loss) if inside else None
        torch.testing.assert_close(found or ask(loss), expected)
        with router.batch({"a": weights, "b": weights}):
            loss = score(model(x)).sum()
        with pytest.raises(gw.RoutingError, match="retain_grad"):
            loss.backward(inputs=[model.table])


@pytest.mark.parametrize("weights", [[True, False, True], [0.5, 0, -2]])
@pytest.mark.parametrize("excluded", [1.0, torch.nan])
def test_a_large_broadcast(weights, excluded):
    gain, x = nn.Parameter(torch.ones(2, 1, 2**14)), torch.randn(3, 2, 2, 2**14)
    x[1] *= excluded
    with gw.route(nn.ParameterList([gain]), {"all": gw.REST}).batch({"all": weights}):
        (gw.mark_examples(x, 0) * gain).sum().backward()
    expected = (weights[0] * x[0] + weights[2] * x[2]).sum(1, keepdim=True)
    torch.testing.assert_close(gain.grad, expected)
