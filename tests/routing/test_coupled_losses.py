"""A loss in which one example's term reads another is refused. Ordinary losses are not."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.example_gradients.reference import close
from tests.routing.reference import assert_same, compiled_routing, plain_gradients
from tests.support import gradients

pytestmark = pytest.mark.usefixtures("float64")

N = 4
WEIGHTS = [1.0, 0.0, 2.0, -1.0]


def constant(*shape):
    return torch.arange(torch.Size(shape).numel()).sin().view(shape)


def labels():
    return torch.arange(N)


def scaled_in_place(z):
    z = z * 1
    z[:, 1:] /= 2
    return z.logsumexp(1)


def swapped_in_place(z):
    y = z * 1
    y[0] = z[1]
    return y * z


def pooled(z, how, groups=(0, 1, 2, 3), dim=0):
    """Add up each example's entries by an index, as the pooling of graphs does."""
    rows, index = z.reshape(2 * N, 2), torch.tensor(groups).repeat_interleave(2)
    start, wide = torch.zeros(N, 2), index[:, None].expand(-1, 2)
    if dim:
        return start.T.scatter_add(1, wide.T.contiguous(), rows.T).T
    if how == "index_add":
        return start.index_add(0, index, rows)
    if how == "scatter_add":
        return start.scatter_add(0, wide, rows)
    return start.scatter_reduce(0, wide, rows, how, include_self=False)


POOLING = ("index_add", "scatter_add", "mean", "amax")


class Doubled(torch.autograd.Function):
    """Changes the batch axis, as a gather from all ranks does."""

    @staticmethod
    def forward(ctx, z):
        return torch.cat([z, z * 0 + 1, z * 0])

    @staticmethod
    def backward(ctx, grad):
        return grad[:N]


TERMS = {  # one for each example
    "cross entropy": lambda z: F.cross_entropy(z, labels(), reduction="none"),
    "smoothed": lambda z: F.cross_entropy(z, labels(), reduction="none", label_smoothing=0.1),
    "against constants": lambda z: (z @ constant(N, N)).log_softmax(1).diag(),
    "diagonal of a product": lambda z: (z @ z.tanh().T).diag().exp(),
    "cosine": lambda z: F.cosine_similarity(z, z.cos()),
    "detached statistic": lambda z: ((z - z.mean(0).detach()) / z.detach().std()).square().sum(1),
    "loop": lambda z: torch.stack([row.dot(row.sin()).exp() for row in z]),
    "gather": lambda z: z.log_softmax(1).gather(1, labels()[:, None])[:, 0],
    "index": lambda z: z.softmax(1)[labels(), labels()].log(),
    "flat": lambda z: z.T.reshape(-1).sin().view(N, N).T.flatten().view(N, 2, 2).prod(2).sum(1),
    "there and back": lambda z: z.flip(0).roll(1, 0).exp().roll(-1, 0).flip(0).mul(z).sum(1),
    "cut and joined": lambda z: torch.cat([part.exp() for part in z.split([1, 3])]).mul(z).sum(1),
    "shifted": lambda z: (z[:, 1:] - z[:, :-1]).abs().cumsum(1).amax(1),
    "in place": scaled_in_place,
    "network": lambda z: (
        F.avg_pool1d(F.conv1d(z[:, None], constant(2, 1, 2)), 2).relu().sum((1, 2))
    ),
    "margin": lambda z: F.multi_margin_loss(z, labels(), reduction="none"),
    "layer norm": lambda z: F.layer_norm(z, (N,)).pow(3).sum(1),
    "determinant": lambda z: torch.linalg.det(z.view(N, 2, 2)),
    "distances": lambda z: torch.cdist(z, constant(3, N)).min(1).values,
    "logits": lambda z: F.binary_cross_entropy_with_logits(z, z.sigmoid(), reduction="none").sum(1),
    **{how: lambda z, how=how: pooled(z, how).exp().sum(1) for how in POOLING},
    "pooled along columns": lambda z: pooled(z, "scatter_add", dim=1).exp().sum(1),
    "pooled onto its own row": lambda z: z.index_add(0, labels(), z.sin()).exp().sum(1),
}
TOTALS = {  # functions of the examples' terms
    "root mean square": lambda t: t.square().mean().sqrt(),
    "norm": lambda t: t.norm(),
    "mse": lambda t: F.mse_loss(t, constant(N)).log(),
    "python sum": lambda t: sum(t.exp().unbind()).log(),
    "constant matrix": lambda t: (constant(3, N) @ t.exp()).sum(),
    "distance": lambda t: torch.dist(t, constant(N)),
    "margin": lambda t: F.multi_margin_loss(t[:, None] * constant(3), labels() % 3),
    "masked": lambda t: t[constant(N) > 0.5].square().mean(),
    "hardest": lambda t: t.topk(2).values.exp().mean(),
    "dice": lambda t: t.sigmoid().sum() / (t.square().sum() + 1),
    "stacked totals": lambda t: torch.stack([t.exp().sum(), t.cosh().mean()]).log().sum(),
    "centred and summed": lambda t: ((t - t.mean()) * constant(N)).sum(),
}
COUPLED = {
    "contrastive": lambda z: F.cross_entropy(constant(N, N) @ z.T, labels()),
    "two views": lambda z: F.cross_entropy(z @ z.tanh().T, labels()),
    "pairwise sigmoid": lambda z: F.logsigmoid(z @ z.T),
    "ranking": lambda z: F.logsigmoid(z[:2] - z[2:]),
    "one pair": lambda z: F.logsigmoid(z[0].sum() - z[1].sum()),
    "a hinge on one pair": lambda z: (9 - z[0, 0] + z[1, 0]).relu(),
    "shifted": lambda z: F.pad(z[:, 0], (1, -1)) * z[:, 0],
    "two means": lambda z: F.softplus(z[::2].mean() - z[1::2].mean()),
    "a product of means": lambda z: z.exp().mean() * z.cosh().mean(),
    "after a gather": lambda z: Doubled.apply(z).logsumexp(0),
    "inactive hinge": lambda z: (z - z.roll(1, 0) - 100).relu(),
    "margin": lambda z: F.margin_ranking_loss(z[:2, 0], z[2:, 0], torch.ones(2)),
    "triplet": lambda z: F.triplet_margin_loss(z, z.sin(), z[[1, 2, 3, 0]]),
    "centred": lambda z: (z - z.mean(0)).square(),
    "variance": lambda z: z.var(),
    "feature means": lambda z: z.mean(0).square(),
    "normalised": lambda z: z / z.norm(),
    "softmax over the batch": lambda z: z.softmax(0),
    "logsumexp": lambda z: z[:, 0].logsumexp(0),
    "cox": lambda z: z[:, 0].logcumsumexp(0),
    "covariance": lambda z: (z.T @ z).square(),
    "distances": lambda z: torch.cdist(z, z.sin()),
    "pdist": lambda z: F.pdist(z),
    "batch norm": lambda z: F.batch_norm(z, None, None, training=True),
    "mse between rows": lambda z: F.mse_loss(z, z.flip(0)),
    "in place": swapped_in_place,
    "determinant": lambda z: torch.linalg.det(z),
    **{how: lambda z, how=how: pooled(z, how, (0, 0, 1, 2)).exp() for how in POOLING[:3]},
    "pooled along columns": lambda z: pooled(z, "scatter_add", (0, 0, 1, 2), dim=1).exp(),
    "pooled onto another row": lambda z: z.index_add(0, labels().roll(1), z.sin()).exp(),
    "pooled, then compared": lambda z: pooled(z, "amax", (1, 0, 2, 3)) * z[:, :2],
}


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, N))


def step(handle, arguments, loss, inside, forward=None, x=None):
    handle.model.zero_grad()
    with handle.batch(**arguments) as batch:
        z = (forward or handle.model)(constant(N, 3) if x is None else x)
        value = loss(z).sum() if inside else None
    (value if inside else loss(z).sum()).backward()
    return batch


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("terms", TERMS.values(), ids=TERMS)
def test_a_sum_of_terms(model, terms, inside):
    data = [torch.randn(N, 3) for _ in range(2)]
    expected = [plain_gradients(model, lambda m, x=x: terms(m(x)), WEIGHTS) for x in data]
    with gw.route(model, {"all": gw.REST}) as router:
        for x, wanted in zip(data, expected, strict=True):
            step(router, {"weights": {"all": WEIGHTS}}, terms, inside, x=x)
            assert_same(gradients(model), wanted)


def through_rows(model, loss, weights):
    """The gradient that passes through each example's rows, weighted."""
    model.zero_grad()
    z = model(constant(N, 3))
    z.register_hook(lambda grad: grad * torch.as_tensor(weights).to(grad)[:, None])
    loss(z).sum().backward()
    return gradients(model)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("total", TOTALS.values(), ids=TOTALS)
def test_a_function_of_the_total(model, total, inside):
    expected = through_rows(model, lambda z: total(z.sum(1)), WEIGHTS)
    with gw.route(model, {"all": gw.REST}) as router:
        step(router, {"weights": {"all": WEIGHTS}}, lambda z: total(z.sum(1)), inside)
    assert_same(gradients(model), expected)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("loss", COUPLED.values(), ids=COUPLED)
def test_a_coupled_loss_is_refused_unless_allowed(model, loss, inside):
    routes = {"weights": {"all": WEIGHTS}}
    for attach, arguments in (
        (lambda m, **o: gw.route(m, {"all": gw.REST}, **o), routes),
        (gw.per_example, {}),
    ):
        with attach(model) as handle, pytest.raises(gw.RoutingError, match="couples examples"):
            step(handle, arguments, loss, inside)
        assert all(p.grad is None for p in model.parameters())
    if loss is not COUPLED["inactive hinge"]:  # which has no gradient
        expected = through_rows(model, loss, WEIGHTS)
        with gw.route(model, {"all": gw.REST}, allow_mixing=True) as router:
            step(router, routes, loss, inside)
        assert_same(gradients(model), expected)


def test_pairs_with_equal_weights_or_one_group(model):
    def pairs(z):
        return F.logsigmoid(z[:2].sum(1) - z[2:].sum(1))

    alone = [plain_gradients(model, lambda m: pairs(m(constant(N, 3))), w) for w in torch.eye(2)]
    with gw.route(model, {"all": gw.REST}) as router:
        step(router, {"weights": {"all": [1, 0, 1, 0]}}, pairs, False)
        assert_same(gradients(model), alone[0])
        with pytest.raises(gw.RoutingError, match="couples examples, in log_sigmoid"):
            step(router, {"weights": {"all": [1, 1, 0, 0]}}, pairs, False)
    with gw.per_example(model) as probe:
        each = step(probe, {"groups": [0, 1, 0, 1]}, pairs, False)
    close(each.norms, torch.stack([nn.utils.get_total_norm(grads.values()) for grads in alone]))


def test_a_loss_after_a_reentrant_checkpoint_around_the_model(model):
    def forward(x):
        return checkpoint(model, x.requires_grad_(), use_reentrant=True)

    with (
        gw.route(model, {"all": gw.REST}) as router,
        pytest.raises(gw.RoutingError, match="couples"),
    ):
        step(router, {"weights": {"all": WEIGHTS}}, COUPLED["contrastive"], False, forward)


def test_a_loss_after_the_router_is_removed(model):
    with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": WEIGHTS}):
        z = model(constant(N, 3))
    with pytest.raises(gw.RoutingError, match="couples"):
        COUPLED["contrastive"](z).backward()


def test_a_loss_on_what_a_hook_has_kept_counts_only_where_weights_differ(model):
    kept = []
    model[1].register_forward_hook(lambda module, args, output: kept.append(output))

    def loss(z):
        return z.sum() + (kept[-1] @ kept[-1].T).logsumexp(1).sum()

    expected = plain_gradients(model, lambda m: loss(m(constant(N, 3))), 1)
    with gw.route(model, {"first": "0", "last": "2"}) as router:
        with pytest.raises(gw.RoutingError, match="couples"):
            step(router, {"weights": {"first": WEIGHTS, "last": 1}}, loss, False)
        step(router, {"weights": {"first": 1, "last": WEIGHTS}}, loss, False)
    close(model[0].weight.grad, expected["0.weight"])


@pytest.mark.parametrize(
    "body",
    [lambda z, gain: (z.sum(0) * gain).flatten(), lambda z, gain: z.mean(0).square().sum()],
    ids=["a sum times examples", "a loss on the mean"],
)
def test_coupling_inside_the_model(body):
    class Model(nn.Linear):
        def forward(self, x, gain):
            return body(super().forward(x), gain)

    model = Model(3, 3)
    with (
        gw.route(model, {"all": gw.REST}) as router,
        pytest.raises(gw.RoutingError, match="examples"),
    ):
        step(router, {"weights": {"all": WEIGHTS}}, torch.sum, False, lambda x: model(x, x.cos()))


def test_gradients_for_other_tensors_are_not_refused(model):
    x = constant(N, 3).requires_grad_()
    (expected,) = torch.autograd.grad(COUPLED["two views"](model(x)), x)
    with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": WEIGHTS}):
        close(torch.autograd.grad(COUPLED["two views"](model(x)), x)[0], expected)


@pytest.mark.slow
@compiled_routing
@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_model_and_a_compiled_loss(model, inside):
    terms, routes = TERMS["cross entropy"], {"weights": {"all": WEIGHTS}}
    expected = through_rows(model, terms, WEIGHTS)
    compiled, loss = (torch.compile(f, backend="aot_eager", fullgraph=True) for f in (model, terms))
    with gw.route(model, {"all": gw.REST}) as router:
        step(router, routes, loss, inside, compiled)
        assert_same(gradients(model), expected)
        with pytest.raises(gw.RoutingError, match="couples"):
            step(router, routes, COUPLED["contrastive"], inside, compiled)


@pytest.mark.slow
def test_clip_runs_under_allow_mixing():
    transformers = pytest.importorskip("transformers")
    tower = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.CLIPConfig(
        text_config={**tower, "vocab_size": 20, "bos_token_id": 0, "eos_token_id": 2},
        vision_config={**tower, "image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    model = transformers.CLIPModel(config).eval()
    data = {"input_ids": torch.randint(20, (N, 5)), "pixel_values": torch.randn(N, 3, 8, 8)}

    def rows(weights):
        def weigh(module, args, output):
            output.register_hook(lambda grad: grad * torch.as_tensor(weights).to(grad)[:, None])

        hooks = [
            m.register_forward_hook(weigh) for m in (model.text_projection, model.visual_projection)
        ]
        found = plain_gradients(model, lambda m: m(**data, return_loss=True).loss, 1)
        for hook in hooks:
            hook.remove()
        return {name: grad for name, grad in found.items() if name != "logit_scale"}

    expected, alone = rows(WEIGHTS), [rows(weights) for weights in torch.eye(N)]
    with (
        gw.route(model, {"all": gw.REST}, allow_mixing=True) as router,
        router.batch({"all": WEIGHTS}),
    ):
        model(**data, return_loss=True).loss.backward()
    assert_same(gradients(model), expected, 1e-6)
    with gw.per_example(model, allow_mixing=True) as probe, probe.batch(keep=True) as each:
        model(**data, return_loss=True).loss.backward()
    assert_same(
        each.gradients, {name: torch.stack([one[name] for one in alone]) for name in expected}, 1e-6
    )


def test_each_backward_of_a_batch_is_checked_and_no_later_one(model):
    with gw.route(model, {"all": gw.REST}) as router:
        with router.batch({"all": WEIGHTS}) as batch:
            model(constant(N, 3)).sum().backward()
            first, second = model(constant(N, 3)), model(constant(N, 3))
        first.sum().backward()
        with pytest.raises(gw.RoutingError, match="couples"):
            COUPLED["contrastive"](second).backward()
        del first, second
        gc.collect()
        assert batch and not router._attachment.model.pending
