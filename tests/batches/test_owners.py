"""Batches whose rows have stated owners: documents, graphs, bags, packs and lists."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.routing.reference import (
    assert_same,
    check,
    check_silence,
    compiled_routing,
    gradients,
    plain_gradients,
    score,
)

pytestmark = pytest.mark.usefixtures("float64")
DOCUMENTS = torch.tensor([[0, 0, 0, 1, 1, 1, 1, -1], [2, 2, 3, 3, 3, -1, -1, -1]])


def sum_by(owners, values, size):
    """Sum one value for each row into one for each example, without the padding."""
    return values.new_zeros(size + 1).index_add(0, owners.flatten() % (size + 1), values)[:size]


def check_all(model, losses, size, **options):
    check(model, losses, size, real=False, **options)
    check(model, losses, size, "entries", **options)
    model.zero_grad()
    check_silence(model, losses, size, **options)


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv, self.out, self.options = nn.Linear(4, 12), nn.Linear(4, 4), options

    def forward(self, x, mask):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, **self.options)
        return self.out(mixed.transpose(1, 2).flatten(2))


def same_document(owners):
    return (owners[:, :, None] == owners[:, None])[:, None]


def document_losses(x, mask, owners=DOCUMENTS):
    def losses(model):
        out = model(gw.mark_examples(x, 0, owners=owners), mask)
        return sum_by(owners, score(out.flatten(0, 1)), int(owners.max()) + 1)

    return losses


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float64).min, -1e4])
def test_packed_documents(hidden):
    mask = same_document(DOCUMENTS) | (DOCUMENTS < 0)[:, None, :, None]  # padding sees everything
    mask = mask if hidden is None else torch.randn(mask.shape).masked_fill(~mask, hidden)
    check_all(Attention(), document_losses(torch.randn(2, 8, 4), mask), 4)


def test_padding_after_causal_documents():
    owners = torch.tensor([[1, 1, 1, -1], [0, 0, -1, -1]])
    check_all(Attention(is_causal=True), document_losses(torch.randn(2, 4, 4), None, owners), 2)


def test_a_learnt_bias_in_the_mask():
    class Biased(Attention):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(2, 8, 8))

        def forward(self, x, mask):
            return super().forward(x, self.bias.masked_fill(~mask, -torch.inf))

    check_all(Biased(), document_losses(torch.randn(2, 8, 4), same_document(DOCUMENTS)), 4)


def test_learnt_queries_that_each_pool_one_document():
    class Pool(nn.Linear):
        def forward(self, x, mask):
            keys = super().forward(x)
            return super().forward(F.scaled_dot_product_attention(self.weight, keys, keys, mask))

    owners, x = torch.tensor([0, 0, 1, 3, 2, 2, -1]), torch.randn(7, 4)
    mask = torch.arange(4)[:, None] == owners
    check_all(Pool(4, 4), lambda m: score(m(gw.mark_examples(x, 0, owners=owners), mask)), 4)


def _one_leak(mask, query, key):
    mask[0, 0, query, key] = True
    return mask


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True}),
        (_one_leak(same_document(DOCUMENTS), 3, 2), {}),
        (_one_leak(same_document(DOCUMENTS), 3, 7), {}),
        (-20.0 * ~same_document(DOCUMENTS), {}),
    ],
)
def test_documents_that_can_attend_to_each_other(mask, options):
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    with pytest.raises(gw.RoutingError, match=r"scaled_dot_product_attention.* mixes examples"):
        check(Attention(**options), document_losses(torch.randn(2, 8, 4), mask), 4)


def test_a_mask_that_changes_between_steps():
    model, mask = Attention(), same_document(DOCUMENTS)
    losses = document_losses(torch.randn(2, 8, 4), mask)
    check(model, losses, 4)
    _one_leak(mask, 3, 2)
    with pytest.raises(gw.RoutingError, match="scaled_dot_product_attention"):
        check(model, losses, 4)


def test_nan_stays_in_an_excluded_row_of_documents():
    model, x = Attention(), torch.randn(2, 8, 4)
    losses, weights = document_losses(x, same_document(DOCUMENTS)), [1, 2, 0, 0]
    expected = plain_gradients(model, losses, weights)
    x[1] = torch.nan
    with gw.route(model, {"r": gw.REST}).batch({"r": weights}):
        losses(model).sum().backward()
    assert_same(gradients(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_packed_language_model(family):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 20}
    more = {"intermediate_size": 24, "num_key_value_heads": 2} if family == "Llama" else {}
    config = getattr(transformers, f"{family}Config")(**sizes, **more, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config).double().eval()
    owners = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2, 2]])
    ids, positions = torch.randint(20, (1, 9)), torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2, 3]])

    def losses(m, use_cache=False):
        marked = gw.mark_examples(ids, 0, owners=owners)
        return sum_by(
            owners, score(m(marked, position_ids=positions, use_cache=use_cache)[0][0]), 3
        )

    check_all(model, losses, 3, rtol=1e-5)
    with pytest.raises(gw.RoutingError, match="scaled_dot_product_attention"):
        check(model, lambda m: losses(m, use_cache=True), 3)  # which makes one causal mask


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.first, self.last, self.pool = nn.Linear(4, 4), nn.Linear(4, 4), pool

    def forward(self, x):
        return self.last(self.pool(self.first(x).tanh()))


ROWS = torch.tensor([1, 1, 0, 2, -1, 2, 2, 0])


def _scatter(h, how):
    index = (ROWS % 4)[:, None].expand_as(h)
    return h.new_zeros(4, 4).scatter_reduce(0, index, h, how, include_self=False)[:3]


@pytest.mark.parametrize(
    "pool",
    [
        lambda h: _scatter(h, "mean"),
        lambda h: _scatter(h, "amax"),
        lambda h: h.new_zeros(4, 4).scatter_add(0, (ROWS % 4)[:, None].repeat(1, 4), h)[:3],
        lambda h: h.new_zeros(3, 4).index_add(0, ROWS.clamp(min=0), h * (ROWS >= 0)[:, None]),
        lambda h: torch.stack([h[ROWS == n].sum(0) for n in range(3)]),  # noqa: SIM300
        lambda h: h[torch.tensor([[2, 7], [0, 1], [3, 6]])].amax(1),
    ],
)
def test_sums_with_one_owner_for_each_result(pool):
    x = gw.mark_examples(torch.randn(8, 4), 0, owners=ROWS)
    check_all(Pooled(pool), lambda m: score(m(x)), 3)


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (lambda h: h.new_zeros(3, 4).index_add(0, torch.arange(8) % 3, h), "index_add.* mixes"),
        (lambda h: h.new_zeros(3, 4).index_add(0, ROWS.clamp(min=0), h), "index_add.*padding"),
        (lambda h: (h + h.roll(1, 0))[:3], "add.* mixes"),
    ],
)
def test_a_row_with_two_owners(pool, message):
    x = gw.mark_examples(torch.randn(8, 4), 0, owners=ROWS)
    with pytest.raises(gw.RoutingError, match=message):
        check(Pooled(pool), lambda m: score(m(x)), 3)


def test_padding_teaches_nothing_and_an_example_may_have_no_rows():
    model, x = nn.Linear(4, 1), gw.mark_examples(torch.randn(8, 4), 0, owners=ROWS)
    router = gw.route(model, {"r": gw.REST})
    with router.batch({"r": [1, 10, 100, 1000]}):
        model(x).sum().backward()
    assert model.bias.grad.item() == 2 + 20 + 300
    with router.batch({"r": 1}):
        model(x).sum().backward()
    assert router.summary().scalars()["routing/r/examples"] == 4 + 3


def graphs(sizes=(3, 1, 4, 5)):
    """Random graphs. The last node of each has no edges."""
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    linked = (owners[:, None] == owners) & (torch.rand(len(owners), len(owners)) < 0.8)
    last = torch.tensor(sizes).cumsum(0) - 1
    linked[last], linked[:, last] = False, False
    return torch.randn(len(owners), 4), linked.fill_diagonal_(False).nonzero().T, owners


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 1, 4, 5), (4, 4)])
@pytest.mark.parametrize(
    ("name", "options"),
    [("GCN", {}), ("GAT", {"heads": 2}), ("GAT", {"v2": True}), ("GraphSAGE", {}), ("GIN", {})],
)
def test_pytorch_geometric(name, options, sizes):
    from torch_geometric import nn as geometric

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = getattr(geometric, name)(4, 6, 2, **options), nn.Linear(6, 2)

        def forward(self, x, edges, owners):
            return self.head(geometric.global_mean_pool(self.body(x, edges), owners))

    model, (x, edges, owners) = Classifier(), graphs(sizes)
    gw.mark_examples(x, 0, owners=owners)
    check_all(model, lambda m: score(m(x, edges, owners)), len(sizes))
    crossing = torch.cat([edges, torch.tensor([[0], [len(x) - 2]])], 1)
    with pytest.raises(gw.RoutingError, match=r"(scatter_add_|add) in .* mixes examples"):
        check(model, lambda m: score(m(x, crossing, owners)), len(sizes))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("closed", [False, True])
def test_bags_of_flat_ids(mode, closed):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = nn.EmbeddingBag(5, 4, mode=mode, include_last_offset=closed)
            self.head = nn.Linear(4, 2)

        def forward(self, ids, offsets):
            return self.head(self.bags(ids, offsets, shares if mode == "sum" else None))

    owners, shares = torch.tensor([0, 0, 0, 2, 3, 3]), torch.randn(6)
    ids = gw.mark_examples(torch.randint(5, (6,)), 0, owners=owners)
    offsets = torch.tensor([0, 3, 3, 4, 6][: 4 + closed])  # the second bag is empty
    check_all(Bags(), lambda m: score(m(ids, offsets)), 4)
    offsets[1] = 2
    with pytest.raises(gw.RoutingError, match=r"embedding_bag.* mixes examples"):
        check(Bags(), lambda m: score(m(ids, offsets.index_fill(0, torch.tensor(2), 2))), 4)


def test_a_discriminator_that_reads_packs_of_rows():
    class Discriminator(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows.view(-1, 8))

    model = Discriminator(nn.Linear(8, 6), nn.LeakyReLU(), nn.Linear(6, 1))
    x = gw.mark_examples(torch.randn(6, 4), 0, owners=torch.arange(6) // 2)
    check_all(model, lambda m: score(m(x)), 3)


class Images(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.conv, self.head, self.join = nn.Conv2d(3, 4, 2), nn.Linear(4, 2), join

    def forward(self, images):
        return self.head(self.join(self.conv, images))


def _copied(conv, images):
    batch = images[0].new_zeros(len(images), 3, 6, 6)
    for image, place in zip(images, batch, strict=True):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return conv(batch).mean((2, 3))


def _padded(conv, images):
    padded = [F.pad(x, (0, 6 - x.shape[2], 0, 6 - x.shape[1])) for x in images]
    return conv(torch.stack(padded)).mean((2, 3))


@pytest.mark.parametrize(
    "join",
    [
        _copied,
        _padded,
        lambda conv, images: torch.stack([conv(x).mean((1, 2)) for x in images]),
        lambda conv, images: conv(torch.cat([F.interpolate(x[None], 4) for x in images])).amax(
            (2, 3)
        ),
        lambda conv, images: pad_sequence([conv(x).flatten(1).T for x in images], True).sum(1),
    ],
)
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_images(join, kind):
    images = kind(torch.randn(3, height, width) for height, width in [(3, 6), (5, 4), (6, 2)])
    assert gw.mark_examples(images, 0) is images
    check_all(Images(join), lambda m: score(m(images)), 3)
    with pytest.raises(gw.RoutingError, match="has 3 examples"):
        check(Images(join), lambda m: score(m(images)).repeat(2)[:4], 4)


def test_a_list_that_was_not_marked():
    images = [torch.randn(3, 4, 4), torch.randn(3, 4, 4)]
    model = Images(lambda conv, images: conv(torch.stack(images)).mean((2, 3)))
    with pytest.raises(gw.RoutingError, match=r"list.*mark_examples\(items, 0\)"):
        check(model, lambda m: score(m(images)), 2)
    model.conv.register_forward_pre_hook(lambda _, args: gw.mark_examples(args[0], 0))
    check(model, lambda m: score(m(images)), 2)


@pytest.mark.parametrize(
    ("dim", "owners", "message"),
    [
        (0, [0, 1, 1], "integer tensor"),
        (0, torch.zeros(3), "integer tensor"),
        (0, torch.zeros(3, dtype=torch.bool), "integer tensor"),
        (0, torch.tensor(0), r"shape \(\)"),
        (0, torch.tensor([0, 1]), r"shape \(2,\).*\(3, 4\)"),
        (1, torch.zeros(4, 1, dtype=torch.long), "from 1 on"),
        (0, torch.tensor([0, -2, 1]), "owner -2"),
        (0, torch.tensor([0, 2, 1]), "owners up to 2"),
        (None, torch.tensor([0, 1, 1]), "dim"),
        ("0", None, "dim"),
    ],
)
def test_bad_owners_raise_at_the_call(dim, owners, message):
    router = gw.route(nn.Linear(4, 1), {"r": gw.REST})
    with pytest.raises(gw.RoutingError, match=message), router.batch({"r": [1, 0]}):
        gw.mark_examples(torch.ones(3, 4), dim, owners=owners)


def test_owners_are_copied():
    model, owners = nn.Linear(4, 1), torch.tensor([0, 1, 1], dtype=torch.int32)
    x = gw.mark_examples(torch.ones(3, 4), 0, owners=owners)
    owners.zero_()
    with gw.route(model, {"r": gw.REST}).batch({"r": [1, 0]}):
        model(x).sum().backward()
    assert model.bias.grad.item() == 1


@pytest.mark.parametrize(
    ("items", "dim"), [([torch.ones(2), 3], 0), ([torch.ones(2)] * 2, 0), ([torch.ones(2, 2)], 1)]
)
def test_bad_lists(items, dim):
    with pytest.raises(gw.RoutingError, match="mark_examples"):
        gw.mark_examples(items, dim)


def test_owners_of_a_tensor_inside_an_object():
    class Graph:
        x = gw.mark_examples(torch.randn(8, 4), 0, owners=ROWS)

    class Reader(Pooled):
        def forward(self, graph):
            return super().forward(graph.x)

    check_all(Reader(lambda h: _scatter(h, "sum")), lambda m: score(m(Graph())), 3)
    leaky = Reader(lambda h: h.new_zeros(3, 4).index_add(0, ROWS.clamp(min=0), h))
    with pytest.raises(gw.RoutingError, match="padding"):
        check(leaky, lambda m: score(m(Graph())), 3)
    with pytest.raises(gw.RoutingError, match=r"2 values.*owners"):
        check(leaky, lambda m: score(m(Graph()))[:2], 2)


@pytest.mark.slow
@compiled_routing
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_documents(checkpointed):
    class Block(Attention):
        def forward(self, x, mask):
            run = super().forward
            return checkpoint(run, x, mask, use_reentrant=False) if checkpointed else run(x, mask)

    model, mask = Block(), same_document(DOCUMENTS)
    losses = document_losses(torch.randn(2, 8, 4), mask)
    compiled = torch.compile(model, backend="aot_eager")
    check(model, losses, 4, run=compiled)
    _one_leak(mask, 3, 2)
    with pytest.raises(gw.RoutingError, match="scaled_dot_product_attention"):
        check(model, losses, 4, run=compiled)
