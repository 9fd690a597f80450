"""The table of layouts: what it does not know, and what users add to it."""

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.selection import resolve
from tests.selection.blocks import Custom, check, custom, fused, hf, silenced
from tests.selection.support import masks, randomize


def test_a_fused_attention_is_not_known_by_its_names():
    block = Custom(None, qkv=nn.Linear(4, 12), proj=nn.Linear(4, 4))
    block.num_heads = 2
    with pytest.raises(gw.SelectionError, match=r"register_layout\(Custom, gw.AttentionLayout"):
        resolve(block, gw.heads("", 0))
    layout = gw.AttentionLayout({"qkv": "qkv"}, "proj", 2, interleaved=True)
    with gw.register_layout(Custom, lambda block: layout):
        assert masks(block, gw.heads("", 0))["qkv.bias"].tolist() == [1] * 6 + [0] * 6


def test_a_registered_layout_lasts_until_removed():
    model, run = fused()
    randomize(model)
    reference = silenced(model, "", "fc2", lambda width: torch.tensor([2]))
    with gw.register_layout(Custom, gw.MLPLayout("fc1", "fc2", fused=2, interleaved=True)):
        check(model, run, gw.hidden_units("", 2), reference)
    with pytest.raises(gw.SelectionError, match="12 outputs"):
        resolve(model, gw.hidden_units("", 2))


def test_bad_layouts():
    with pytest.raises(gw.SelectionError, match="module class first"):
        gw.register_layout("Custom", gw.MLPLayout("a", "b"))
    with pytest.raises(gw.SelectionError, match=r"must be a gw.MLPLayout"):
        gw.register_layout(Custom, {"into": "a"})
    with pytest.raises(gw.SelectionError, match="each of 'q', 'k' and 'v'"):
        gw.AttentionLayout({"qk": "qk"}, "o", 2)
    with (
        gw.register_layout(Custom, gw.MLPLayout("fc_1", "fc2")),
        pytest.raises(gw.SelectionError, match=r"names 'fc_1'.*Nearest: 'fc1'"),
    ):
        resolve(fused()[0], gw.hidden_units("", 0))


def test_the_wrong_level_points_to_the_right_one():
    model, _ = hf("bert")
    with pytest.raises(gw.SelectionError, match=r"It knows 'encoder.layer.0.attention'"):
        resolve(model, gw.heads("**.attention.self", 0))
    with pytest.raises(gw.SelectionError, match=r"It knows 'encoder.layer.0'"):
        resolve(model, gw.hidden_units("encoder", 0))
    with pytest.raises(gw.SelectionError, match="out of range for the 4 heads"):
        resolve(model, gw.heads("**.attention", 4))


def test_reading_a_forward_leaves_the_block_alone():
    def run(m, x):
        m.seen.append(x)
        m.last = x
        return m.a(m.b(x))

    model, _ = custom(run, "a", "b")
    model.seen = []
    model.a.register_forward_hook(lambda *_: model.seen.append("hook"))
    before = dict(vars(model))
    assert list(masks(model, gw.hidden_units("", 0))) == ["a.weight", "b.weight", "b.bias"]
    assert vars(model) == before and not model.seen
