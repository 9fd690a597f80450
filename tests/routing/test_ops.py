"""Users' own code: every way of using a parameter, against one backward per region."""

import pytest
import torch
from torch import nn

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
