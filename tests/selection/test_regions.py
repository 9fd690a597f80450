import copy
import gc
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.selection import Inventory, resolve
from tests.selection.support import assert_masks, masks


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def forms(model, region):
    return {s.name: "whole" if c.whole else c.dim for s, c in resolve(model, region).items()}


def test_whole_parameters_in_model_order(model):
    first = {"0.weight": "whole", "0.bias": "whole"}
    for region in ("0", model[0], "0.*", model[0].parameters(), ["0.bias", model[0].weight]):
        assert list(forms(model, region).items()) == list(first.items())
    assert list(forms(model, "**.bias")) == ["0.bias", "2.bias"]
    for region in ("", "*", nn.Linear, nn.Module):
        assert len(forms(model, region)) == 4


@pytest.mark.parametrize(
    "index",
    [
        [1, 3],
        (-1, 1, 1),
        {1, 3},
        slice(1, None, 2),
        slice(None, None, -2),
        range(1, 4, 2),
        np.array([1, 3], dtype=np.int32)[::-1],
        torch.tensor([1, 3], dtype=torch.uint8),
        [False, True, False, True],
        np.array([False, True, False, True]),
    ],
    ids=str,
)
def test_every_spelling_of_an_index(model, index):
    assert masks(model, gw.out_features("0", index))["0.bias"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("index", [2, -2, np.int64(2), torch.tensor(2)], ids=repr)
def test_a_single_index(model, index):
    assert masks(model, gw.out_features("0", index))["0.bias"].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("index", [4, -5, [0, 9], slice(0, 5), range(5), [True, False]], ids=str)
def test_an_index_that_does_not_fit_names_the_layer(model, index):
    with pytest.raises(gw.SelectionError, match=r"the 4 output features of '0' \(Linear\)"):
        resolve(model, gw.out_features("0", index))


@pytest.mark.parametrize(
    "index", [0.5, True, "a", None, [[0]], slice(0.5), slice(0, 2, 0)], ids=str
)
def test_what_is_no_index_is_refused_at_once(index):
    with pytest.raises(gw.SelectionError):
        gw.out_features("0", index)


def test_indices_and_masks_are_copied(model):
    index, mask = np.array([1]), torch.eye(4, 3, dtype=torch.bool)
    regions = gw.in_features("2", index), gw.entries("0.weight", mask)
    index[0] = 2
    mask.fill_(False)
    column = (torch.arange(4) == 1).expand(2, 4)
    assert_masks(model, regions, {"0.weight": torch.eye(4, 3).bool(), "2.weight": column})


def test_each_cover_has_its_smallest_form(model):
    rows = torch.zeros(4, 3, dtype=torch.bool)
    rows[1] = True
    assert forms(model, gw.entries("0.weight", rows)) == {"0.weight": 0}
    assert forms(model, gw.entries("0.weight", [[0, 1, 0]] * 4)) == {"0.weight": 1}
    assert forms(model, gw.entries("0.weight", rows | ~rows)) == {"0.weight": "whole"}
    assert forms(model, [gw.in_features("0", 0), gw.in_features("0", [1, 2])]) == {
        "0.weight": "whole"
    }
    assert forms(model, [gw.in_features("0", 0), gw.entries("0", rows)]) == {"0.weight": None}
    for nothing in (gw.entries("0", rows & ~rows), gw.out_features("0", []), gw.complement("")):
        assert forms(model, nothing) == {}


def test_empty_regions(model):
    for nothing in ([], (), {}, [[], {}]):
        assert gw.masks(model, nothing) == {}
    assert forms(model, gw.complement([])) == forms(model, "")
    assert forms(model, [[], "0"]) == forms(model, "0")


def test_masks_are_a_region_and_belong_to_the_caller(model):
    region = [gw.entries("2.weight", torch.eye(2, 4)), gw.out_features("0", 1), "2.bias"]
    row = torch.arange(4) == 1
    expected = {"0.weight": row[:, None].expand(4, 3), "0.bias": row}
    expected |= {"2.weight": torch.eye(2, 4).bool(), "2.bias": torch.ones(2).bool()}
    found = gw.masks(model, region)
    assert list(found) == list(expected)
    assert_masks(model, found, expected)
    outside = gw.complement(found)
    found["2.weight"].fill_(True)
    found["0.weight"][0, 0] = True
    assert found["0.weight"].sum() == 4
    assert_masks(model, region, expected)
    assert_masks(model, gw.complement(outside), expected)


def test_a_dict_or_an_empty_list_serves_holds_and_routes(model):
    with gw.ablate(model, []) as hold:
        assert model[0].weight.all()
        hold.update({"0.weight": np.eye(4, 3)})
        assert torch.equal(model[0].weight == 0, torch.eye(4, 3).bool())
    for region, taught in (({"2.bias": [True, False]}, [3, 2]), ([], [2, 2])):
        model.zero_grad()
        with gw.isolate(model, region) as split:
            with split.batch(forget=[True, False, False]):
                model(torch.ones(3, 3)).sum().backward()
            assert model[2].bias.grad.tolist() == taught
            assert split.summary()["forget"].entries == len(region)
            assert split.summary()["general"].examples == 2


def test_complement(model):
    region = [gw.out_features("0", 1), gw.in_features("0", 0), "2.bias"]
    inside = masks(model, region)
    outside = {
        name: ~inside.get(name, torch.zeros_like(p, dtype=torch.bool))
        for name, p in model.named_parameters()
    }
    assert_masks(model, gw.complement(region), outside)
    assert_masks(model, gw.complement(gw.complement(region)), inside)


def test_a_mask_function_sees_each_parameter(model):
    expected = {name: p > 0 for name, p in model.named_parameters()}
    assert_masks(model, gw.entries(nn.Linear, lambda p: p > 0), expected)


def test_tied_parameters_are_one():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    rows = (torch.arange(5) < 2)[:, None].expand(5, 3)
    assert_masks(model, [gw.in_features("0", 0), gw.out_features("1", 1)], {"0.weight": rows})


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ("0.wieght", "Nearest: '0.weight'"),
        ("1", r"'1' \(ReLU\) has no parameters"),
        (torch.ones(4, 3), "not a parameter of this model"),
        (gw.entries("0.weight", torch.ones(3, 4)), r"\(3, 4\) does not fit '0.weight'"),
        (gw.entries("0", torch.ones(4)), r"\(4,\) does not fit '0.weight'"),
        (gw.entries(nn.Linear, torch.ones(4, 3)), "does not fit '2.weight'"),
        (gw.entries("0", lambda p: p), "'0.weight' holds values other than 0 and 1"),
        (gw.entries("0", lambda p: None), "'0.weight' must be a bool tensor"),
        (gw.REST, "gw.route.*gw.complement"),
        (["0", gw.REST], "only by itself"),
        (gw.complement(gw.REST), "only by itself"),
        ({"0.wieght": torch.ones(4, 3)}, "Nearest: '0.weight'"),
        ({"0.weight": torch.ones(3, 4)}, r"\(3, 4\), but here it has shape \(4, 3\)"),
        (iter([]), "used up"),
    ],
)
def test_bad_regions(model, region, message):
    with pytest.raises(gw.SelectionError, match=message):
        resolve(model, region)


@pytest.mark.parametrize("region", ["0", gw.out_features("0", 0)], ids=str)
def test_a_lazy_layer_needs_a_forward_first(region):
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(gw.SelectionError, match="lazy"):
        resolve(model, region)
    model(torch.ones(3))
    assert list(forms(model, region)) == ["0.weight", "0.bias"]


def test_regions_survive_pickling(model):
    assert pickle.loads(pickle.dumps(gw.REST)) is copy.deepcopy(gw.REST) is gw.REST
    region = gw.complement(gw.hidden_units("", [0]))
    assert forms(model, pickle.loads(pickle.dumps(region))) == forms(model, region)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: "3",
        lambda model: "3.0.weight",
        lambda model: "3.*",
        lambda model: ["4", "2.**.bias"],
        lambda model: model[3],
        lambda model: model[3][0].weight,
        lambda model: gw.out_features("3.0", 1),
        lambda model: gw.entries("3.0", torch.eye(2)),
    ],
)
def test_resolving_a_region_runs_as_many_lines_in_a_large_model_as_in_a_small_one(make):
    def lines_run(blocks):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(blocks)))
        inventory, region, events = Inventory(model), make(model), []
        inventory.resolve(region)  # the first use builds the indices

        def trace(frame, event, arg):
            events.append(event)
            return trace

        before = sys.gettrace()
        gc.disable()  # finalizers would run lines of their own
        sys.settrace(trace)
        try:
            inventory.resolve(region)
        finally:
            sys.settrace(before)
            gc.enable()
        return len(events)

    assert lines_run(100) == lines_run(5)
