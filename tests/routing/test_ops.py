"""Users' own code: every way of using a parameter, against one backward per region."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.routing.custom_models import BODIES, LAYERS, Custom, N
from tests.routing.reference import check, check_silence, score

pytestmark = pytest.mark.usefixtures("float64")
KINDS = [("whole", False), ("units", False), ("units", True), ("entries", True)]


@pytest.mark.parametrize("name", BODIES)
def test_custom_code(name):
    model, x = Custom(BODIES[name]), torch.randn(N, N, N)
    for kind, real in KINDS:
        check(model, lambda m: score(m(x)), N, kind, real)
    for kind in ("whole", "units", "entries"):
        model.zero_grad()
        check_silence(model, lambda m: score(m(x)), N, kind)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, rank = LAYERS[name]
    model, x = make(), torch.randn(N, N, *[N] * rank)
    for p in model.parameters():
        nn.init.normal_(p)

    def losses(m):
        out = m(x)
        return score(out[0] if isinstance(out, tuple) else out)

    for kind, real in KINDS:
        check(model, losses, N, kind, real)
    for kind in ("units", "entries"):
        model.zero_grad()
        check_silence(model, losses, N, kind)


@pytest.mark.parametrize("options", [{}, {"padding_idx": -1}, {"sparse": True}, {"max_norm": 9.0}])
@pytest.mark.parametrize("kind", ["whole", "units", "entries"])
def test_embeddings(options, kind):
    model, ids = nn.Embedding(5, N, **options), torch.randint(5, (N, N))
    check(model, lambda m: score(m(ids)), N, kind)
    assert model.weight.grad.is_sparse == model.sparse


def test_embedding_bag():
    ids = torch.randint(5, (N, N))
    check(nn.EmbeddingBag(5, N), lambda m: score(m(ids)), N)


def test_rare_tokens_scaled_by_frequency_need_allow_mixing():
    model, ids = nn.Embedding(3, N, scale_grad_by_freq=True), torch.randint(3, (N, N))
    with pytest.raises(RuntimeError, match="mixes examples"):
        check(model, lambda m: score(m(ids)), N)
    check(model, lambda m: score(m(ids)), N, allow_mixing=True)


@pytest.mark.parametrize("size", [1, 2, 23])
@pytest.mark.parametrize("name", ["functional", "class token", "loop", "experts", "einsum"])
def test_other_batch_sizes(name, size):
    def body(m, x):
        if name == "class token":
            return torch.cat([m.v.expand(len(x), 1, N), x], 1)
        if name == "loop":
            return torch.stack([x[:, t] @ m.w + torch.zeros(len(x), N) @ m.w for t in range(N)], 1)
        return BODIES[name](m, x)

    x = torch.randn(size, N, N)
    for real in (False, True):
        check(Custom(body), lambda m: score(m(x)), size, real=real)


def test_complex_parameters():
    model, x = nn.Linear(N, N, dtype=torch.complex128), torch.randn(N, N, dtype=torch.complex128)
    check(model, lambda m: score(m(x).abs()), N)


def refused(model, losses, message):
    with pytest.raises(gw.RoutingError, match=message):
        check(model, losses, N)


def test_as_strided_is_worked_out_anew_for_other_strides():
    def body(m, x):
        time_major = x.transpose(0, 1).contiguous().transpose(0, 1)
        first, second = (t.as_strided((N, N, N), (N * N, N, 1)) for t in (x, time_major))
        return first @ m.w + (second @ m.w).transpose(0, 1)

    x = torch.randn(N, N, N)
    check(Custom(body), lambda m: score(m(x)), N)


@pytest.mark.parametrize(
    "beyond",
    [
        lambda x: x[0].as_strided((N, N, N), (16, 4, 1)),
        lambda x: x[1:].as_strided((N, N), (N, 1), 0),
    ],
)
def test_as_strided_beyond_its_operand_is_refused(beyond):
    x = torch.randn(N, N, N)
    refused(Custom(lambda m, x: beyond(x)), lambda m: score(m(x)), "could not follow.*as_strided")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table.take(ids[:, None].expand(N, N)),
    ],
)
def test_rows_of_a_constant_table_belong_to_their_ids(look_up):
    class LookUp(nn.Linear):
        def forward(self, ids):
            return super().forward(look_up(table, ids))

    table, ids = torch.randn(9, N), torch.randint(9, (N,))
    check(LookUp(N, N), lambda m: score(m(ids)), N)


def test_group_norm_with_one_value_in_each_group():
    model, x = nn.GroupNorm(N, N), torch.randn(N, N)
    with gw.route(model, {"all": gw.REST}).batch({"all": [0, 1, 0, 0]}):
        model(x).backward(x)
    torch.testing.assert_close(model.bias.grad, x[1])


class ByFrequency(nn.Embedding):
    def forward(self, ids):
        return torch.embedding(self.weight, ids, -1, True)


@pytest.mark.parametrize(
    "make", [lambda: nn.EmbeddingBag(3, N, scale_grad_by_freq=True), lambda: ByFrequency(3, N)]
)
def test_other_look_ups_scaled_by_frequency(make):
    model, ids = nn.Sequential(make(), nn.Linear(N, N)), torch.randint(3, (N, N))
    refused(model, lambda m: score(m(ids)), "embedding.*mixes examples")
    check(model, lambda m: score(m(ids)), N, allow_mixing=True)
    model[0].requires_grad_(False)
    check(model, lambda m: score(m(ids)), N)


def _without_gradients(m, x):
    with torch.no_grad():
        mean, shares = x.mean(0), x.softmax(0)
    return (x - mean) * shares


def _fake_quantized(m, x):
    step = x.abs().max() / 7
    return x + ((x / step).round() * step - x).detach()


STATISTICS = {
    "detached first": lambda m, x: x / x.detach().abs().max(),
    "detached last": lambda m, x: (x - x.mean(0).detach()) * m.v,
    "blended": lambda m, x: x * x.detach().softmax(0),
    "under no_grad": _without_gradients,
    "straight through": _fake_quantized,
    "a memory of the batch": lambda m, x: F.scaled_dot_product_attention(
        x.transpose(0, 1), *[x.detach().transpose(0, 1)] * 2
    ).transpose(0, 1),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_mixing_that_carries_no_gradient(name):
    model, x = Custom(STATISTICS[name]), torch.randn(N, N, N)
    for kind, real in KINDS:
        check(model, lambda m: score(m(x)), N, kind, real)


def test_a_statistic_of_the_data():
    class Standardised(nn.Linear):
        def forward(self, x):
            return super().forward((x - x.mean(0)) / x.std(0) + x.cumsum(0))

    x = torch.randn(N, N)
    check(Standardised(N, N), lambda m: score(m(x)), N)


def _same_call_with_and_without_a_gradient(m, x):
    with torch.no_grad():
        mean = x.mean(0)
    return (x - mean) + (x - x.mean(0))


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.detach().mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x.detach() - x.mean(0),
        lambda m, x: x.flip(0) + x.detach(),
        lambda m, x: x * (x.flip(0) + x).detach().softmax(0),
        lambda m, x: x.detach().sort(0)[0],
        lambda m, x: torch.einsum("bti,ctj,ij->bti", x, x.detach(), m.w),
        lambda m, x: x - (x.detach().mean(0) * m.v).softmax(-1) * x.mean(0),
        lambda m, x: Centre.apply(x),
        _same_call_with_and_without_a_gradient,
    ],
)
def test_mixing_that_only_looks_harmless(body):
    x = torch.randn(N, N, N)
    refused(Custom(body), lambda m: score(m(x)), "(mixes|reduces over the) examples")


class TwoInputs(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(N, N), nn.Linear(N, N), body

    def forward(self, x, other):
        return self.body(self, x, other).chunk(2)


def _written_below(m, x, other):
    out = x.new_zeros(2 * N, N)
    out[:N], out[N:] = m.a(x), m.b(other)
    return out


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, other: m.a(torch.cat([x, other])),
        lambda m, x, other: m.a(torch.vstack([other, x])),
        lambda m, x, other: torch.cat([m.a(x), m.b(other)]),
        lambda m, x, other: F.pad(m.a(x), (0, 0, 0, N)) + F.pad(m.b(other), (0, 0, N, 0)),
        _written_below,
    ],
)
def test_an_input_put_below_the_first_has_not_met_it(body):
    model, x, other = TwoInputs(body), torch.randn(N, N), torch.randn(N, N)

    def losses(m):
        return sum(map(score, m(x, other)))

    refused(model, losses, "mark_examples")
    gw.mark_examples(other, 0)
    check(model, losses, N)
