"""`on_finding` delivers each finding once, from a `backward()` that has finished."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from tests.watching.loops import batch_loss, classifier, perceptron, run


def with_unused_layer():
    model = classifier(perceptron)
    model.spare = nn.Linear(2, 2)
    return model, torch.optim.Adam(model.parameters())


def test_a_function_gets_each_finding_once_after_16_watched_steps():
    (model, optimizer), told = with_unused_layer(), []
    watcher = gw.watch(model, every=2, on_finding=lambda f: told.append((watcher.steps, f.where)))
    run(model, optimizer, 64)
    assert told == [(31, "spare")]


def test_warn():
    model, optimizer = with_unused_layer()
    gw.watch(model, on_finding="warn")
    with pytest.warns(gw.GradwireWarning, match="no_gradient at spare"):
        run(model, optimizer, 16)


def test_raise_leaves_whole_gradients_and_the_run_can_go_on():
    model, optimizer = with_unused_layer()
    gw.watch(model, on_finding="raise")
    run(model, optimizer, 15)
    with pytest.raises(gw.GradwireError, match="no_gradient at spare"):
        batch_loss(model).backward()
    assert all(parameter.grad is not None for parameter in model.body.parameters())
    run(model, optimizer, 16)


@pytest.mark.two_ranks
def test_all_ranks_raise_when_one_has_a_finding():
    model = classifier(perceptron)
    wrapped = nn.parallel.DistributedDataParallel(model)
    extra = torch.nan if dist.get_rank() else 0  # the gradients stay finite
    with gw.watch(model, on_finding="raise") as watcher:
        with pytest.raises(gw.GradwireError, match="non_finite at head") as error:
            run(wrapped, torch.optim.Adam(model.parameters()), loss=lambda m: batch_loss(m) + extra)
        assert watcher.steps == 16
        assert ("On rank 1" in str(error.value)) == (dist.get_rank() == 0)
        batch_loss(wrapped).backward()


@pytest.mark.two_ranks
def test_one_rank_may_watch_alone():
    model = classifier(perceptron)
    wrapped = nn.parallel.DistributedDataParallel(model)
    with gw.watch(model, on_finding=None if dist.get_rank() else "raise") as watcher:
        run(wrapped, torch.optim.Adam(model.parameters()))
    assert watcher.steps == 32
