"""A bad argument is a short `SelectionError` at the call that was given it."""

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.selection import resolve

BIG = torch.ones(30, 30)
QKV = {"qkv": "qkv"}


def mlp():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))


def with_layout(function):
    with gw.register_layout(nn.Sequential, function):
        resolve(mlp(), gw.hidden_units("", 0))


CALLS = [
    lambda: gw.select(BIG, ""),
    lambda: gw.select(mlp(), {"a": BIG}),
    lambda: gw.select(mlp(), lambda name, module: BIG),
    lambda: gw.out_features(None, 0),
    lambda: gw.in_features([BIG], 0),
    lambda: gw.hidden_units([], 0),
    lambda: gw.heads(gw.REST, 0),
    lambda: gw.out_features("0", 2**70),
    lambda: gw.out_features("0", range(10**30)),
    lambda: gw.out_features("0", {0: BIG}),
    lambda: gw.out_features("0", slice(BIG)),
    lambda: gw.out_features("0", torch.zeros(1, dtype=torch.long, device="meta")),
    lambda: gw.complement(None),
    lambda: gw.complement({"a": BIG * 2}),
    lambda: gw.complement({0: BIG}),
    lambda: gw.entries([], BIG),
    lambda: gw.entries({"a": BIG}, BIG),
    lambda: gw.masks(BIG, ""),
    lambda: gw.top_entries(BIG, 1),
    lambda: gw.top_entries({}, 1),
    lambda: gw.top_entries({0: BIG}, 1),
    lambda: gw.top_entries({"a": None}, 1),
    lambda: gw.top_entries({"a": BIG * torch.nan}, 1),
    lambda: gw.top_entries({"a": BIG * 1j}, 1),
    lambda: gw.top_entries({"a": BIG}, 901),
    lambda: gw.top_entries({"a": BIG}, 10**400),
    lambda: gw.top_entries({"a": BIG}, -1),
    lambda: gw.top_entries({"a": BIG}, 2.0),
    lambda: gw.top_entries({"a": BIG}, float("nan")),
    lambda: gw.top_entries({"a": BIG}, True),
    lambda: gw.top_entries({"a": BIG}, BIG),
    lambda: gw.top_entries({"a": BIG}, 1, largest="no"),
    lambda: gw.entries(3, BIG),
    lambda: gw.entries(gw.REST, BIG),
    lambda: gw.entries("0", None),
    lambda: gw.entries("0", BIG * 2),
    lambda: gw.entries("0", BIG.to("meta")),
    lambda: resolve(mlp(), gw.entries("0", lambda: True)),
    lambda: gw.MLPLayout([], "1"),
    lambda: gw.MLPLayout(0, "1"),
    lambda: gw.MLPLayout([BIG], "1"),
    lambda: gw.MLPLayout(torch.tensor(1), "1"),
    lambda: gw.MLPLayout("0", 1),
    lambda: gw.MLPLayout("0", "1", fused=0),
    lambda: gw.MLPLayout("0", "1", interleaved="False"),
    lambda: gw.AttentionLayout(["qkv"], "o", 2),
    lambda: gw.AttentionLayout({"qkv": BIG}, "o", 2),
    lambda: gw.AttentionLayout({0: "qkv"}, "o", 2),
    lambda: gw.AttentionLayout(QKV, None, 2),
    lambda: gw.AttentionLayout(QKV, "o", 2.0),
    lambda: gw.register_layout(BIG, gw.MLPLayout("0", "1")),
    lambda: gw.register_layout(nn.Sequential, BIG),
    lambda: gw.register_layout(nn.Sequential, gw.MLPLayout),
    lambda: with_layout(lambda block: ("0", "1")),
    lambda: with_layout(lambda block: block.heads),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_short_error(call):
    with pytest.raises(gw.SelectionError) as caught:
        call()
    assert len(str(caught.value)) < 300
    assert "tensor(" not in str(caught.value)


def test_a_list_of_names_is_copied():
    names = ["0"]
    region = gw.out_features(names, 0)
    names[0] = "1"
    assert [slot.name for slot in resolve(mlp(), region)] == ["0.weight", "0.bias"]
