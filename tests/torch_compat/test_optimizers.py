import copy

import pytest
import torch
from torch import nn

from gradwire.torch_compat import optimizers
from gradwire.torch_compat.optimizers import has_step_hooks, stepping_optimizers


def sgd():
    return torch.optim.SGD(nn.Linear(1, 1).parameters())


def test_steps_in_progress_are_on_the_stack():
    outer, inner, seen = sgd(), sgd(), []
    outer.step(lambda: inner.step(lambda: seen.extend(stepping_optimizers())))
    assert seen == [inner, outer] and not stepping_optimizers()


def test_an_optimizers_own_hooks_are_seen():
    optimizer = sgd()
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *_: None):
            assert has_step_hooks(optimizer)
        assert not has_step_hooks(optimizer)


def test_a_callback_runs_between_the_update_and_the_post_hooks():
    optimizer, log = sgd(), []
    count = optimizers.count_post_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: log.append("hook"))
    undo = optimizers.before_post_hooks(log.append)
    optimizer.step(lambda: log.append("closure"))
    undo()
    assert log == ["closure", optimizer, "hook"]
    assert optimizers.count_post_hooks(optimizer) == count + 1


def test_a_callback_runs_when_a_step_raises_and_at_no_other_time():
    optimizer, seen = sgd(), []
    undo = optimizers.on_failed_step(lambda: seen.extend(stepping_optimizers() or [None]))
    optimizer.step()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), torch.profiler.record_function("other"):
        raise ZeroDivisionError
    undo()
    assert seen == [optimizer]


def test_a_step_gets_hooks_without_the_base_class():
    class Bare(torch.optim.Optimizer):
        def __init__(self):
            self.param_groups = []

        def step(self):
            return stepping_optimizers()

    bare = Bare()
    assert optimizers.has_hooked_step(type(sgd())) and not optimizers.has_hooked_step(Bare)
    assert optimizers.call_with_step_hooks(Bare.step, bare) == [bare]


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "ASGD",
        "Adam",
        "AdamW",
        "NAdam",
        "RAdam",
        "Adamax",
        "Adadelta",
        "RMSprop",
        "Rprop",
        "Adafactor",
        "Muon",
    ],
)
def test_initial_state_trains_as_no_state_does(name):
    layers = [layer := nn.Linear(2, 2, bias=False), copy.deepcopy(layer)]
    options = {"momentum": 0.9} if name == "SGD" else {}
    for layer in layers:
        optimizer = getattr(torch.optim, name)(layer.parameters(), **options)
        if layer is layers[0]:
            optimizers.initialize_state(optimizer)
            assert optimizer.state[layer.weight] and layer.weight.grad is None
        layer.weight.square().sum().backward()
        optimizer.step()
    assert torch.equal(layers[0].weight, layers[1].weight)
