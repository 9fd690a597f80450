"""What a hold refuses, and the odd models that it must not."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import gradwire as gw
from tests.holding import support as s


def test_a_backward_that_needs_the_old_values_fails():
    model = s.mlp()
    with gw.ablate(model, s.region()):
        loss = s.loss_of(model)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("replace", [False, True])
@s.HOLDS
def test_a_resized_parameter_is_an_error(hold, replace):
    layer, other = nn.Linear(4, 3, bias=False), s.mlp()
    start, handle = layer.weight.detach().clone(), hold(layer, gw.out_features("", 0))

    def resize(rows):
        if replace:
            layer.weight = nn.Parameter(torch.zeros(rows, 4))
        else:
            layer.weight.data = torch.zeros(rows, 4)

    resize(5)
    s.train(other, s.adamw(other))
    actions = [s.loss_of(layer).backward, s.adamw(layer).step, lambda: handle.update("weight")]
    for action in actions + [handle.remove] * (hold is gw.ablate):
        with pytest.raises(gw.GradwireError, match=r"'weight' changed shape from \(3, 4\) to \(5"):
            action()
    if hold is gw.ablate:
        resize(3)
    handle.remove()
    assert torch.equal(layer.weight[0], start[0]) == (hold is gw.ablate)


def test_a_reparametrized_parameter_is_an_error():
    model = s.mlp()
    with gw.freeze(model, s.region()):
        parametrizations.weight_norm(model[0])
        with pytest.raises(gw.GradwireError, match=r"'0.weight' was reparametrized"):
            s.train(model, s.adamw(model))


def test_an_ablation_keeps_its_values_through_a_reparametrization():
    model = s.mlp()
    start, hold = s.values(model), gw.ablate(model, s.region())
    parametrizations.weight_norm(model[0])
    with pytest.raises(gw.GradwireError, match="was reparametrized"):
        hold.remove()
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    hold.remove()
    s.assert_held(model, start)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model():
    model = torch.jit.script(plain := s.mlp())  # the two share their parameters
    start = s.values(plain)
    with gw.ablate(model, s.region()):
        s.train(model, s.adamw(model))
        model.load_state_dict(model.state_dict())
        s.assert_held(plain, s.zeros(plain))
    s.assert_held(plain, start)


def test_bad_input_changes_nothing():
    model = s.mlp()
    start, wrong = s.values(model), ["0", gw.entries("2.weight", torch.ones(2, 2))]
    with pytest.raises(gw.SelectionError, match=r"does not fit '2.weight'"):
        gw.prune(model, wrong)
    with gw.ablate(model, s.region()) as hold:
        with pytest.raises(gw.SelectionError):
            hold.update(wrong)
        s.assert_held(model, s.zeros(model))
    s.assert_same(model, start)
    with pytest.raises(gw.GradwireError, match="was removed"):
        hold.update("0")
    with pytest.raises(gw.GradwireError, match=r"'0.weight' is on the meta device"):
        gw.ablate(model.to("meta"), "0")
