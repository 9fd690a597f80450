from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils import checkpoint as stock

from gradwire.core.replay import carry
from gradwire.torch_compat.checkpoint import patch_both_runs


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_runs_are_wrapped_also_after_the_patch_is_undone(reentrant):
    log, x = [], torch.zeros(1, requires_grad=True)

    @contextmanager
    def span(name, args):
        log.append((name, args == (x, 2)))
        try:
            yield
        finally:
            log.append("end")

    def begin(args, is_reentrant):
        assert args[0] is x and is_reentrant == reentrant
        first_run, rerun = partial(span, "first", args), partial(span, "again")
        return SimpleNamespace(first_run=first_run, rerun=rerun)

    def stretch(x, factor):
        log.append("run")
        return (x * factor).sin()

    undo = carry(begin)  # the one owner of the patch, which other tests may have left in place
    try:
        y = stock.checkpoint(stretch, x, 2, use_reentrant=reentrant)
    finally:
        undo()
    y.backward()
    assert log == [("first", True), "run", "end", ("again", True), "run", "end"] and x.grad == 2


def test_undoing_the_patch_restores_pytorchs_own():
    before = stock._checkpoint_hook, stock.CheckpointFunction.forward
    undo = patch_both_runs(print)
    assert stock._checkpoint_hook is not before[0]
    undo()
    assert (stock._checkpoint_hook, stock.CheckpointFunction.forward) == before
