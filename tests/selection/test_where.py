from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradwire as gw


def block():
    return nn.Sequential(OrderedDict(mlp=nn.Linear(2, 2), act=nn.ReLU()))


@pytest.fixture
def model():
    return nn.Sequential(OrderedDict(mlp=nn.Linear(2, 2), blocks=nn.Sequential(block(), block())))


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("", [""]),
        ("*", ["mlp", "blocks"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("blocks.*.mlp", ["blocks.0.mlp", "blocks.1.mlp"]),
        ("**.mlp", ["mlp", "blocks.0.mlp", "blocks.1.mlp"]),
        ("blocks.**.act", ["blocks.0.act", "blocks.1.act"]),
        ("blocks.1.**", ["blocks.1.mlp", "blocks.1.act"]),
        ("blocks.[1-5].a?t", ["blocks.1.act"]),
        ("blocks.[!1]", ["blocks.0"]),
        (nn.ReLU, ["blocks.0.act", "blocks.1.act"]),
        (lambda name, module: name.endswith("1"), ["blocks.1"]),
        (["blocks.1", ("mlp", "m*")], ["mlp", "blocks.1"]),
    ],
)
def test_matches_come_in_model_order(model, where, names):
    assert list(gw.select(model, where).items()) == [(n, model.get_submodule(n)) for n in names]


def test_two_stars_match_everything(model):
    assert gw.select(model, "**") == dict(model.named_modules())


def test_a_shared_module_comes_once_and_answers_to_each_name():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer)
    assert list(gw.select(model, layer)) == list(gw.select(model, "*")) == ["0"]
    assert list(gw.select(model, "1")) == ["1"]


def test_names_ignore_wrappers(model):
    inner = model.blocks[0]
    model.blocks[0] = checkpoint_wrapper(inner)
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert list(gw.select(wrapped, nn.Linear)) == ["mlp", "blocks.0.mlp", "blocks.1.mlp"]
    assert gw.select(wrapped, model.blocks[0]) == {"blocks.0": inner}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("blocks.0.mpl", "Nearest: 'blocks.0.mlp'"),
        ("**.mpl", r"Nearest: '\*\*.mlp'"),
        ("act", r"'\*\*.act' matches 'blocks.0.act'"),
        (["mlp", "nothing"], "No module matches 'nothing'"),
        ("mlp.weight", "names a parameter.*'mlp'"),
        ("blocks.[5-1]", "not a valid glob"),
        (nn.Conv2d, "No module is a Conv2d"),
        (nn.ReLU(), "not part of this model"),
        (lambda name, module: False, "true of no module"),
        (lambda module: True, r"predicate\(name, module\)"),
        ([], "empty list"),
        (3, "Cannot select modules by 3"),
    ],
)
def test_no_match_is_an_error(model, where, message):
    with pytest.raises(gw.SelectionError, match=message):
        gw.select(model, where)


def test_the_model_comes_first(model):
    with pytest.raises(gw.SelectionError, match="model first"):
        gw.select("mlp", model)
