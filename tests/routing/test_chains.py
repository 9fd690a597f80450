"""Random chains of rearrangements and parameter uses never give a wrong gradient."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.routing.reference import assert_same, gradients, per_region, random_masks, regions_of

N = 4


def _shape(x, rng):
    left, shape = x.numel(), []
    for _ in range(rng.randint(1, 3)):
        shape.append(rng.choice([d for d in (1, 2, 3, 4, 8) if left % d == 0]))
        left //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), left)
    return shape


def _index(x, rng):
    length, items = rng.randint(1, 4), []
    for n in x.shape:
        picks = torch.tensor([rng.randrange(n) for _ in range(length)])
        part = slice(rng.randrange(n), None, rng.randint(1, 2))
        items.append(rng.choice([slice(None), slice(None), part, rng.randrange(n), picks]))
    items.insert(rng.randint(0, len(items)), rng.choice([None, Ellipsis]))
    return tuple(items)


def _order(n, rng):
    return torch.tensor(rng.sample(range(n), n))


def _move(x, rng):
    """Return a random op that only moves, copies or drops entries."""
    d, e = rng.randrange(x.ndim), rng.randrange(x.ndim)
    n, shape, index = x.shape[d], _shape(x, rng), _index(x, rng)
    order, axes = _order(n, rng), _order(x.ndim, rng).tolist()
    spread = order.view([-1 if a == d else 1 for a in range(x.ndim)]).expand(x.shape)
    cut = tuple(i if isinstance(i, slice) else slice(None) for i in index if i not in (None, ...))

    def overwrite(t):
        t = t.clone()
        t[cut] = t.flip(d)[cut]
        return t

    def in_place(t):
        t = t.clone()
        t.narrow(d, 0, 1).copy_(t.narrow(d, n - 1, 1).clone())
        return t

    return rng.choice(
        [
            lambda t: t.reshape(shape),
            lambda t: t.reshape(shape),
            lambda t: t.permute(axes),
            lambda t: t.movedim(d, e),
            lambda t: t.clone().transpose_(d, e),
            lambda t: t.flip(d),
            lambda t: t.roll(1, d),
            lambda t: t.roll(3),
            lambda t: t[index],
            lambda t: t.index_select(d, order),
            lambda t: t.gather(d, spread),
            lambda t: torch.zeros_like(t).scatter(d, spread, t),
            lambda t: torch.zeros_like(t).index_add(d, order, t),
            lambda t: torch.cat([t, t.flip(e)], d),
            lambda t: torch.cat(t.chunk(2, d)[::-1], d),
            lambda t: torch.stack(t.unbind(d), e),
            lambda t: t.repeat([2 if a == d else 1 for a in range(t.ndim)]),
            lambda t: t.repeat_interleave(2, d),
            lambda t: t.unsqueeze(d).expand(*t.shape[:d], 2, *t.shape[d:]),
            lambda t: t.unfold(d, min(n, 2), 1),
            overwrite,
            in_place,
        ]
    )


def _combine(x, owners, rng):
    """Return a random op that combines entries, and each result's presumed owner."""
    d = rng.randrange(x.ndim)
    op = rng.choice(
        [
            lambda t: t.softmax(d),
            lambda t: t.cumsum(d),
            lambda t: t * t.flip(d),
            lambda t: t - t.mean(d, keepdim=True),
        ]
    )
    return op, owners


def _use(x, owners, rng, model):
    """Return a random use of a new parameter, and each result's presumed owner."""
    d, kind = rng.randrange(x.ndim), rng.choice(["linear", "left", "scale", "norm", "einsum"])
    n = x.shape[d if kind == "einsum" else -2 if kind == "left" and x.ndim > 1 else -1]
    shape = {"scale": x.shape[d:], "norm": (n,)}.get(kind, (n, n))
    model.weights.append(nn.Parameter(torch.randn(shape) / math.sqrt(n)))
    w, axes = model.weights[-1], "abcdefghijkl"[: x.ndim]
    ops = {
        "linear": lambda t: F.linear(t, w),
        "left": lambda t: w @ t,
        "scale": lambda t: t * w.exp(),
        "norm": lambda t: F.rms_norm(t, (n,), w, 0.1),
        "einsum": lambda t: torch.einsum(f"{axes},{axes[d]}z->{axes.replace(axes[d], 'z')}", t, w),
    }
    return (lambda t: ops[kind](t).sin()), owners


class Chain(nn.Module):
    """Knows who owns each output entry by applying each move to a tensor of example numbers."""

    def __init__(self, rng, moves_only):
        super().__init__()
        self.weights, self.ops = nn.ParameterList([torch.randn(N)]), []
        x, owners = torch.randn(N, N, N), torch.arange(N).view(N, 1, 1).expand(N, N, N).clone()
        for _ in range(rng.randint(1, 7)):
            kind = rng.choice(["move", "move", "move", "use", "use", "combine"])
            if kind == "move" or moves_only:
                op = _move(x, rng)
                if not (0 < op(x).ndim < 8 and op(x).numel() <= 1024):
                    continue
                owners = op(owners)
            else:
                op, owners = (
                    _combine(x, owners, rng) if kind == "combine" else _use(x, owners, rng, self)
                )
            x = op(x).detach()
            self.ops.append(op)
        self.weights.append(torch.randn(x.shape))
        self.owners = owners

    def forward(self, x):
        x = x * self.weights[0]
        for op in self.ops:
            x = op(x)
        return (x * self.weights[-1]).sin()


def _compare(rng, moves_only):
    torch.manual_seed(0)
    model, x = Chain(rng, moves_only), torch.randn(N, N, N)

    def losses(m):
        out = m(x)
        return torch.stack([out.where(model.owners == i, 0).sum() for i in range(N)])

    masks = random_masks(model, ["a", "b"], rng.choice(["whole", "units", "entries"]))
    weights = {
        "a": torch.tensor([0.3, -1.7, 0.0, 2.9]),
        "b": torch.tensor([False, True, True, False]),
    }
    expected = per_region(model, losses, masks, weights)
    with gw.route(model, regions_of(model, masks)) as router:
        with router.batch(weights):
            total = losses(model).sum()
        total.backward()
    if max(grad.abs().max() for grad in expected.values()) > 1e-12:
        assert_same(gradients(model), expected)
    else:  # the chain cancels, as a copy less its mean does, and leaves rounding alone
        torch.testing.assert_close(gradients(model), expected, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@settings(max_examples=3 * settings().max_examples)
@given(st.randoms(use_true_random=True))
def test_chains_are_right_or_refused(rng):
    try:
        _compare(rng, moves_only=False)
    except gw.RoutingError as error:
        assert "weights." in str(error)


@pytest.mark.usefixtures("float64")
@settings(max_examples=3 * settings().max_examples)
@given(st.randoms(use_true_random=True))
def test_moves_alone_are_never_refused(rng):
    _compare(rng, moves_only=True)
