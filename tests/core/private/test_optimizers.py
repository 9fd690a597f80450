import torch
from torch import nn

from gradwire.core.private.optimizers import has_step_hooks, stepping, uncompiled


def sgd():
    return torch.optim.SGD(nn.Linear(1, 1).parameters())


def test_steps_in_progress_are_on_the_stack():
    outer, inner, seen = sgd(), sgd(), []
    outer.step(lambda: inner.step(lambda: seen.extend(stepping())))
    assert seen == [inner, outer] and not stepping()


def test_an_optimizers_own_hooks_are_seen():
    optimizer = sgd()
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *_: None):
            assert has_step_hooks(optimizer)
        assert not has_step_hooks(optimizer)


def test_dynamo_stays_out():
    traced = uncompiled(lambda: torch.compiler.is_compiling())
    run = torch.compile(lambda x: x + traced(), backend="eager")
    assert run(torch.zeros(())) == 0
