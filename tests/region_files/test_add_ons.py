"""Several growths, and their files loaded in any order, against the model with others at zero."""

import copy
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.selection.blocks import hf, on
from tests.selection.support import randomize, zero

VERSION_2 = Path(__file__).with_name("region_v2.safetensors")


def normed(units=6):
    return nn.Sequential(nn.Linear(4, units), nn.BatchNorm1d(units), nn.Tanh(), nn.Linear(units, 2))


def chain():
    return nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))


def bottleneck():
    return on(pytest.importorskip("torchvision.models.resnet").Bottleneck(20, 5), 2, 20, 3, 3)


MODELS = {
    "bottleneck": (bottleneck, "", "hidden_units"),
    "batch norm": (lambda: on(normed(), 3, 4), "", "hidden_units"),
    "chain": (lambda: on(chain(), 3, 4), "", "hidden_units"),
    "fused gate": (lambda: hf("phi3"), "**.mlp", "hidden_units"),
    "fused heads": (lambda: hf("phi3", num_key_value_heads=2), "**.self_attn", "heads"),
}


def teach(model, region):
    for name, mask in gw.masks(model, region).items():
        model.get_parameter(name).data[mask] = torch.randn(int(mask.sum())).double() / 2
        if isinstance(
            norm := model.get_submodule(name.rpartition(".")[0]), nn.BatchNorm1d | nn.BatchNorm2d
        ):
            norm.running_mean[mask], norm.running_var[mask] = torch.rand(
                2, int(mask.sum())
            ).double()


@pytest.mark.parametrize("name", MODELS)
def test_any_subset_in_any_order(name, tmp_path):
    make, where, kind = MODELS[name]
    model, run = make()
    base, regions = copy.deepcopy(randomize(model)), {}
    for key, count in zip("abc", (2, 4, 2), strict=True):
        regions[key] = pickle.loads(pickle.dumps(gw.grow(model, where, **{kind: count})))
        teach(model, regions[key])
        if middle := {"chain": "2", "bottleneck": "conv2"}.get(name):
            # The units of one add-on may not feed those of another.
            model.get_submodule(middle).weight.data[5:-count, -count:] = 0
        gw.save_region(model, regions[key], tmp_path / key, values=True)
    gw.route(model, {**regions, "core": gw.REST}).remove()  # which refuses regions that overlap
    gw.save_region(model, regions["a"], tmp_path / "a", values=True)
    back = gw.cut(model, list(regions.values()))
    torch.testing.assert_close(back.state_dict(), base.state_dict(), rtol=0, atol=0)
    for order in [*itertools.permutations("abc", 2), "b", "cab"]:
        built, reference = copy.deepcopy(base), copy.deepcopy(model)
        loaded = [gw.load_region(tmp_path / key, into=built, grow=True) for key in order]
        zero(reference, [region for key, region in regions.items() if key not in order])
        torch.testing.assert_close(run(built), run(reference))
        assert not torch.allclose(run(built), run(base))
        assert_refused(tmp_path / order[0], built, "already has this add-on", grow=True)
        zero(reference, regions[order[0]])
        torch.testing.assert_close(run(gw.cut(built, loaded[0])), run(reference))


def numbered():
    model = normed(8)
    for tensor in model.state_dict().values():
        tensor.copy_(1 + torch.arange(tensor.numel()).view_as(tensor))
    return model


def test_version_2_opens():
    """The file has units 6 and 7 of `numbered`, with their norm."""
    gw.load_region(VERSION_2, into=(model := normed(3)), grow=True)
    expected = numbered().state_dict()
    for name in ("0.weight", "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"):
        assert torch.equal(model.state_dict()[name][3:], expected[name][6:])
    assert torch.equal(model[3].weight[:, 3:], expected["3.weight"][:, 6:])


def test_statistics_load_in_place_and_the_others_stay():
    gw.load_region(VERSION_2, into=(model := normed(8)))
    assert model[1].running_var.tolist() == [1] * 6 + [7, 8]


def assert_refused(path, model, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gw.GradwireError, match=message):
        gw.load_region(path, into=model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_units_in_use_are_not_overwritten_beside_unused_ones(tmp_path):
    gw.grow(model := normed(7), "", hidden_units=1)
    gw.save_region(model, gw.hidden_units("", 0), path := tmp_path / "file", values=True)
    assert_refused(path, model, "would overwrite")
    expected = model[3].weight.clone()
    gw.prune(model, gw.load_region(path)).remove()
    gw.load_region(path, into=model)
    assert torch.equal(model[3].weight, expected)


def test_what_does_not_fit_is_refused(tmp_path):
    assert_refused(VERSION_2, normed(), "with grow=True")
    assert_refused(VERSION_2, chain(), "does not fit this model", grow=True)
    assert_refused(VERSION_2, normed(), "both into=model and grow=True", uneven=True)
    wide = normed()
    wide[0] = nn.Linear(5, 6)
    assert_refused(VERSION_2, wide, "'0.weight' was saved with shape", grow=True)
    path, model = tmp_path / "file", normed()
    for region, message in (("3", "not made of whole units"), (gw.hidden_units("", 0), "1.weight")):
        gw.save_region(model, region, path, values=True)
        assert_refused(path, model, f"no add-on.*{message}", grow=True)
    gw.save_region(model, gw.grow(model, "", hidden_units=1), path, values=True)
    assert_refused(path, normed(5), "has 5 hidden units, not 6", grow=True)


def test_weights_between_two_add_ons_are_not_lost(tmp_path):
    base = copy.deepcopy(model := chain())
    regions = [gw.grow(model, "", hidden_units=1) for _ in range(2)]
    model[2].weight.data[6, 6] = 1  # from the first one's unit to the second one's
    gw.save_region(model, regions[1], tmp_path / "b", values=True)
    assert_refused(tmp_path / "b", base, "weights in '2.weight' that are not in it", grow=True)
    gw.save_region(model, regions[0], tmp_path / "a", values=True)
    assert_refused(tmp_path / "a", base, "Save the two as one region", grow=True)
    gw.save_region(model, regions, tmp_path / "both", values=True)
    gw.load_region(tmp_path / "both", into=base, grow=True)
    torch.testing.assert_close(base.state_dict(), model.state_dict(), rtol=0, atol=0)
