"""Rows that were computed from no example teach for the example that reads them, or are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwire as gw
from tests.example_gradients import reference as probes
from tests.routing.reference import check, check_silence, score

pytestmark = pytest.mark.usefixtures("float64")


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.first, self.head = body, nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, *inputs):
        return self.head(self.body(self.first, *inputs))


def check_all(model, losses, size):
    check(model, losses, size)
    check_silence(model, losses, size)
    probes.check(model, losses)


def test_a_masked_write_whose_columns_each_have_one_example():
    def body(first, x, mask):
        z = torch.zeros_like(x)
        z[mask] = first(x[mask])
        return z

    x, mask = torch.randn(2, 3, 3), torch.tensor([[True, False, False], [False, True, True]])
    check_all(Net(body), lambda m: score(m(x, mask)), 2)


def test_a_strided_write_after_an_unrelated_gather_of_the_same_length():
    def body(first, x):
        size, length, _ = x.shape
        side = first(x.transpose(0, 1).flatten(0, 1)[torch.arange(size)])
        flat = x.flatten(0, 1)
        z = torch.zeros_like(flat)
        z[::length] = flat[::length]
        return first(z).view(x.shape) * side[:, None]

    x = torch.randn(2, 3, 3)
    check_all(Net(body), lambda m: score(m(x)), 2)


ALONE = {
    "stack": lambda row, n: torch.stack([torch.zeros(3)] * (n - 1) + [row[0]]),
    "cat": lambda row, n: torch.cat([torch.zeros(n - 1, 3), row]),
    "pad": lambda row, n: F.pad(row, (0, 0, n - 1, 0)),
}


@pytest.mark.parametrize("join", ALONE.values(), ids=ALONE)
def test_constants_beside_a_slice_that_is_back_in_its_place(join):
    x = torch.randn(4, 3)
    check_all(Net(lambda first, x: join(first(x[-1:]), len(x))), lambda m: score(m(x)), 4)


@pytest.mark.parametrize("join", ALONE.values(), ids=ALONE)
def test_constants_beside_one_example_need_a_mark(join):
    x, model = torch.randn(4, 3), Net(lambda first, x: join(first(x.unbind()[-1][None]), len(x)))
    with gw.per_example(model) as probe, pytest.raises(gw.RoutingError, match="mark_examples"):
        probes.run(probe, lambda m: score(m(x)))
    marked = Net(lambda first, x: gw.mark_examples(model.body(first, x), 0))
    check_all(marked, lambda m: score(m(x)), 4)


def test_constants_beside_gathered_rows_that_are_all_one_examples_need_a_mark():
    def body(first, x):
        rows = first(x[torch.tensor([0, 0])])[:, None]  # on a device, the index cannot be read
        return torch.cat([rows, torch.zeros(2, 1, 3)], 1)[0]

    x, model = torch.randn(2, 3), Net(body)
    with gw.route(model, {"all": gw.REST}) as router, pytest.raises(gw.RoutingError):
        with router.batch({"all": [1, 0]}):
            loss = score(model(x)).sum()
        loss.backward()
    marked = Net(lambda first, x: gw.mark_examples(body(first, x), 0))
    check_all(marked, lambda m: score(m(x)), 2)


def test_one_examples_own_padding_needs_no_mark_once_it_is_stacked_or_pooled():
    def stacked(first, x):
        return torch.stack(
            [first(F.pad(row[: n % 2 + 1], (0, 0, 0, 4 - n % 2))) for n, row in enumerate(x)]
        )

    def pooled(first, x):
        return torch.stack([first(F.pad(row, (0, 0, 1, 0))).mean(0) for row in x])

    x = torch.randn(3, 2, 3)
    for body in (stacked, pooled):
        check_all(Net(body), lambda m: score(m(x)), 3)


def test_straight_through_may_not_move_examples():
    class Roll(nn.Module):
        def forward(self, x):
            return x.roll(1, 0)

    model, x = nn.Sequential(nn.Linear(3, 3), Roll(), nn.Linear(3, 1)), torch.randn(4, 3)
    refused = pytest.raises(gw.RoutingError, match="mixes examples")
    with gw.straight_through(model, Roll), gw.per_example(model) as probe, refused:
        probes.run(probe, lambda m: score(m(x)))


def test_as_many_gathered_rows_as_examples():
    class Model(Net):
        def forward(self, x, mask):
            rows = x[mask]
            chosen, z, out = rows[:, 0] > 0, torch.zeros(rows.shape), torch.zeros(x.shape)
            z[chosen] = self.first(rows[chosen])
            out[mask] = self.head(z)
            return out

    x, mask = torch.rand(3, 2, 3), torch.tensor([[1, 0], [1, 1], [0, 0]]).bool()
    x[1, 1] = -1
    check_all(Model(None), lambda m: score(m(x, mask)), 3)


def test_a_node_without_an_incoming_edge_keeps_its_graph():
    def body(first, x, source, target):
        messages = first(torch.cat([x[target], x[source] - x[target]], 1)[:, 1:4])
        return x.new_zeros(len(x), 3).index_add(0, target, messages)

    owners, edges = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([[0, 2, 3], [1, 0, 4]])
    x, model = gw.mark_examples(torch.randn(5, 3), 0, owners=owners), Net(body)
    with gw.route(model, {"all": gw.REST}) as router, router.batch({"all": [1, 10]}):
        model(x, *edges).sum().backward()
    assert model.head.bias.grad.tolist() == [3 + 20] * 3
