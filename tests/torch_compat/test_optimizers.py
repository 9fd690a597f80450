import torch
from torch import nn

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
