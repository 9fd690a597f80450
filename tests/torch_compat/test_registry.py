import gc

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire.torch_compat.registry import Registry


class Owner:
    pass


def logging_registry():
    log = []
    return Registry(lambda: log.append("on") or (lambda: log.append("off"))), log


def test_it_is_installed_once_while_there_are_items():
    registry, log = logging_registry()
    undos = [registry.add(item) for item in (print, print, len)]
    for left in ([print, len], [print], [print]):
        assert registry.items() == left and log == ["on"]
        undo = undos.pop()
        undo()
        undo()
    assert not registry and log == ["on", "off"]


def test_an_item_that_refers_to_its_owner_goes_with_it():
    registry, log = logging_registry()
    owner = Owner()
    undo = registry.add([owner], owner)
    gc.collect()
    assert registry.items() == [[owner]]
    del owner
    gc.collect()
    assert not registry and log == ["on", "off"]
    undo()
    assert log == ["on", "off"]


@pytest.mark.parametrize(
    ("register", "run"),
    [
        (register_optimizer_step_pre_hook, torch.optim.SGD([torch.ones(1)]).step),
        (register_module_parameter_registration_hook, lambda: nn.Linear(1, 1)),
    ],
)
def test_a_global_hook_stays_until_pytorch_has_finished_calling_them(register, run):
    handles, owners = [], [Owner()]

    def install():
        handles.append(register(lambda *_: None))
        return lambda: handles.pop().remove()

    with register(lambda *_: owners.clear()), register(lambda *_: None):
        Registry(install).add(print, owners[0])
        run()
    gc.collect()
    assert not handles
