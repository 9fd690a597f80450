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
    with pytest.raises(gw.GradwireError, match="kind must be"):
        gw.Hold(model, "0", "frozen")
    for bad in (None, 1.5, torch.ones(300), {"0.weight": 1}, iter([])):
        for arguments in ((bad, ""), (model, bad)):
            with pytest.raises(gw.GradwireError, match=r"^(?!.*tensor\().{,300}$"):
                gw.ablate(*arguments)
    with pytest.raises(gw.GradwireError, match=r"'0.weight' is on the meta device"):
        gw.ablate(model.to("meta"), "0")


def nf4():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 4, quant_type="nf4")
    return nn.Sequential(layer).to("cpu")


def to_int8(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("make", [nf4, lambda: to_int8(nn.Sequential(nn.Linear(64, 4)))])
def test_quantized_weights_can_be_frozen_but_not_zeroed(make):
    model = make()
    bias = model[0].bias.detach().clone()
    for hold in (gw.prune, gw.ablate):
        with pytest.raises(gw.GradwireError, match=r"'0.weight' is quantized"):
            hold(model, "0")
    with gw.freeze(model, "0"):
        model[0].bias.sum().backward()
        s.adamw(model).step()
    assert torch.equal(model[0].bias, bias)


@pytest.mark.slow
def test_quantizing_under_an_ablation_writes_nothing_and_keeps_its_values():
    model = nn.Sequential(nn.Linear(64, 4))
    start, weight = s.values(model), model[0].weight
    hold = gw.ablate(model, gw.out_features("0", [0]))
    to_int8(model)
    with pytest.raises(gw.GradwireError, match=r"was quantized.*values are safe"):
        hold.remove()
    model[0].weight = weight
    hold.remove()
    s.assert_same(model, start)


@pytest.mark.slow
def test_offloaded_weights_cannot_be_zeroed():
    accelerate, model = pytest.importorskip("accelerate"), s.mlp()
    hold = gw.ablate(model, "0")
    accelerate.cpu_offload(model, execution_device="cpu")
    for call in (hold.remove, lambda: gw.prune(model, "2")):
        with pytest.raises(gw.GradwireError, match="offloaded"):
            call()
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    hold.remove()
    s.assert_same(model, s.values(s.mlp()))
