"""Attaching is all or nothing, and a handle follows a model that changes."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules.module import _global_module_registration_hooks as registration_hooks

import gradwire as gw
from tests.module_io.helpers import Fn, leaf, line, same

ATTACH = {
    "rewrite": lambda m, where: gw.rewrite(m, where, inputs=gw.at_forward(lambda site: same)),
    "capture": gw.capture,
    "straight_through": gw.straight_through,
}


@pytest.mark.parametrize("where", ["*", gw.op(torch.tanh, "*")])
@pytest.mark.parametrize("attach", ATTACH)
def test_a_failure_half_way_leaves_the_model_plain(attach, where):
    model = nn.Sequential(nn.Tanh(), torch.jit.script(nn.Tanh()))
    before = [dict(vars(module)) for module in (model, model[0])]
    with pytest.raises(gw.GradwireError, match="TorchScript"):
        ATTACH[attach](model, where)
    assert [vars(module) for module in (model, model[0])] == before


@pytest.mark.parametrize("where", ["*", nn.Linear, gw.op(nn.functional.linear, "*")])
def test_follows_a_swapped_head_and_an_appended_block(where):
    model, x = nn.Sequential(line(1), line(1)), leaf(1)
    old, hooks = model[1], set(registration_hooks)
    with gw.rewrite(model, where, inputs=gw.rules.scale(2)), gw.capture(model, where) as seen:
        model[1] = line(3)
        model.append(line(5))
        model(x).backward()
        assert "forward" not in vars(old)
    assert x.grad == 8 * 15 and [seen[name].output for name in seen] == [1, 3, 15]
    assert all("forward" not in vars(module) for module in model.modules())
    assert set(registration_hooks) <= hooks


@pytest.mark.parametrize("where, want", [("0", 2 * (3 + 5)), ("**.layer", 2 * 3)])
def test_an_adapter_that_takes_a_name_takes_its_rule(where, want):
    model, x = nn.Sequential(Fn(lambda m, x: m.layer(x), layer=line(3))), leaf(1)
    with gw.rewrite(model, where, inputs=gw.rules.scale(2)):
        model[0] = Fn(lambda m, x: m.base(x) + m.added(x), base=model[0], added=line(5))
        model(x).backward()
    assert x.grad == want + (5 if where != "0" else 0)


def test_a_module_that_is_wrapped_in_place_keeps_its_one_rule():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, x = nn.Sequential(line(3)), leaf(1)
    with gw.rewrite(model, "*", inputs=gw.rules.scale(2)):
        model[0] = checkpoint_wrapper(model[0])
        model(x).backward()
    assert x.grad == 6


@pytest.mark.parametrize("where", ["*", gw.op(torch.tanh)])
@pytest.mark.parametrize("attach", ATTACH)
def test_a_model_whose_handle_was_never_removed_is_collected(attach, where):
    model = nn.Sequential(nn.Tanh())
    ATTACH[attach](model, where)
    model(leaf(1)).backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("key", [[], torch.ones(2)])
def test_a_captures_key_is_a_string(key):
    layer = line(1)
    with pytest.raises(gw.SelectionError, match="of type str"), gw.capture(layer) as seen:
        seen[key]


def test_a_bad_prepend_leaves_the_module_plain():
    layer = line(1)
    with pytest.raises(gw.RuleError, match="prepend"):
        gw.register_full_backward_hook(layer, print, torch.ones(2))
    assert "forward" not in vars(layer)


def test_a_selected_module_that_leaves_the_model_warns():
    model = nn.Sequential(line(1))
    with gw.rewrite(model, model[0], inputs=same):
        model(leaf(1))
        with pytest.warns(gw.GradwireWarning, match="left the model"):
            model[0] = line(2)


@pytest.mark.parametrize("side", ["params", "outputs_for_params"])
def test_follows_a_parametrization(side):
    layer = line(2)
    with gw.rewrite(layer, **{side: gw.rules.scale(3)}):
        nn.utils.parametrize.register_parametrization(layer, "weight", Fn(torch.square))
        layer(leaf(1)).backward()
    assert layer.parametrizations.weight.original.grad == 12
