"""`gw.top_entries` against a stable sort of all the scores."""

import pickle

import pytest
import torch
from torch import nn

import gradwire as gw

SHAPES = {"a": (7, 5), "b": (), "c": (2, 3, 4), "d": (0,)}


def chosen(scores, amount, **options):
    model = nn.ParameterDict({name: torch.zeros(each.shape) for name, each in scores.items()})
    found = gw.masks(model, gw.top_entries(scores, amount, **options))
    flags = [found.get(name, torch.zeros(each.shape).bool()) for name, each in scores.items()]
    return torch.cat([each.flatten() for each in flags])


def by_sorting(scores, count, largest=True):
    values = [value for each in scores.values() for value in each.flatten().tolist()]
    order = sorted(range(len(values)), key=values.__getitem__, reverse=largest)
    return torch.zeros(len(values)).bool().index_fill(0, torch.tensor(order[:count]).long(), True)


EDGES = torch.tensor([-torch.inf, -1, -1e-45, -0.0, 0.0, 1e-45, 1, 1 + 2**-23, torch.inf])
DRAWS = {
    "float32": torch.randn,
    "bfloat16": lambda shape: torch.randn(shape).bfloat16(),
    "close float64": lambda shape: 1 + 1e-15 * torch.randn(shape).double(),
    "large integers": lambda shape: torch.randint(-9, 9, shape) * 2**59 + torch.randint(3, shape),
    "bool": lambda shape: torch.rand(shape) < 0.5,
    "edges and ties": lambda shape: EDGES[torch.randint(len(EDGES), shape)],
    "mixed": lambda shape: (3 * torch.randn(shape)).to([torch.half, torch.int8][len(shape) % 2]),
    "transposed": lambda shape: torch.randn(shape[::-1]).permute([*range(len(shape))][::-1]),
}


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("draw", DRAWS)
def test_it_equals_a_stable_sort(draw, largest):
    scores = {name: DRAWS[draw](shape) for name, shape in SHAPES.items()}
    for count in (0, 1, 23, 31, 59, 60):
        found = chosen(scores, count, largest=largest)
        assert torch.equal(found, by_sorting(scores, count, largest)), count


def test_ties_across_chunks_and_a_share():
    scores = {"a": torch.randint(3, (300, 500)).float(), "b": torch.randn(1000)}
    assert torch.equal(chosen(scores, 0.6), by_sorting(scores, 90_600))
    assert torch.equal(chosen(scores, 5), by_sorting(scores, 5))
    assert chosen(scores, 1.0).all() and chosen(scores, 1).sum() == 1


def test_per_parameter():
    scores = {"a": torch.randn(4, 5), "b": 9 + torch.randn(8)}
    expected = [by_sorting({"a": scores["a"]}, 5), by_sorting({"b": scores["b"]}, 2)]
    assert torch.equal(chosen(scores, 0.25, per_parameter=True), torch.cat(expected))
    with pytest.raises(gw.SelectionError, match="9 entries from the 8 scores of 'b'"):
        gw.top_entries(scores, 9, per_parameter=True)


def test_the_region_is_small_and_keeps_no_scores():
    scores = {"weight": torch.randn(400, 500)}
    assert len(pickle.dumps(gw.top_entries(scores, 100))) < 2_000
    assert len(pickle.dumps(gw.top_entries(scores, 0.5))) < 200_000 / 8 + 2_000
