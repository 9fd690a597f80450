"""Work and memory follow the size of the model and of the region. Nothing here is timed."""

import gc
import weakref

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.holding.support import python_calls

ROW = gw.out_features(nn.Linear, [0])


def layers(count):
    return nn.Sequential(*[nn.Linear(2, 2) for _ in range(count)])


def convert(model):
    gw.ablate(model, ROW)
    return model.double


def load(model):
    state = layers(len(model)).state_dict()
    gw.ablate(model, ROW)
    return lambda: model.load_state_dict(state)


def step_each_parameter(model):
    gw.freeze(model, gw.in_features(nn.Linear, [0]))  # the biases are not held
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    model(torch.ones(2)).sum().backward()
    return lambda: [optimizer.step() for optimizer in optimizers]


def hold_each_layer(model):
    return lambda: [gw.prune(layer, ROW) for layer in model]


@pytest.mark.parametrize("prepare", [convert, load, step_each_parameter, hold_each_layer])
def test_work_is_linear_in_the_number_of_held_parameters(prepare):
    def work(count):
        model = layers(count)
        return python_calls(prepare(model))

    work(1)  # imports and caches
    assert work(120) < 4.2 * work(30)


@pytest.mark.parametrize("change", ["replace", "reparametrize"])
def test_the_last_of_many_optimizers_still_meets_a_changed_parameter(change):
    model = layers(12)
    gw.freeze(model, ROW)

    def iteration():
        model(torch.ones(2)).sum().backward()
        for optimizer in [torch.optim.SGD([p], lr=1, weight_decay=1) for p in model.parameters()]:
            optimizers.append(optimizer)
            optimizer.step()

    optimizers = []
    iteration()
    if change == "replace":
        model[-1]._parameters["weight"] = nn.Parameter(torch.ones(2, 2))
        iteration()
        assert (model[-1].weight == 1).all(1).tolist() == [True, False]
    else:
        nn.utils.parametrizations.weight_norm(model[-1])
        with pytest.raises(gw.GradwireError, match="was reparametrized"):
            iteration()


def tensor_bytes():
    gc.collect()
    tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
    storages = [t.untyped_storage() for t in tensors if t.layout is torch.strided and t.is_cpu]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("hold", [gw.freeze, gw.ablate])
@pytest.mark.parametrize("scattered", [False, True])
def test_a_small_hold_keeps_only_its_own_entries_of_a_pending_gradient(hold, scattered):
    layer = nn.Linear(256, 256, bias=False)
    layer(torch.randn(256)).sum().backward()
    expected = layer.weight.grad.clone()
    region = gw.entries("weight", torch.eye(256).bool()) if scattered else ROW
    before = tensor_bytes()
    with hold(layer, region):
        mask_bytes = 256 * 256 if scattered else 0
        assert tensor_bytes() - before < mask_bytes + 4000
    assert torch.equal(layer.weight.grad, expected)


def test_a_model_that_was_held_is_freed_without_the_garbage_collector():
    model = layers(1)
    gc.disable()
    try:
        gw.ablate(model, "").remove()
        reference = weakref.ref(model[0])
        del model
        assert reference() is None
    finally:
        gc.enable()
