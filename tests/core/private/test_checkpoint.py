from contextlib import contextmanager

import pytest
import torch
from torch.utils import checkpoint as stock

from gradwire.core.private.checkpoint import patch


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
        return span("first", args), lambda again: span("again", again)

    def stretch(x, factor):
        log.append("run")
        return (x * factor).sin()

    before = stock._checkpoint_hook, stock.CheckpointFunction.forward
    undo = patch(begin)
    try:
        y = stock.checkpoint(stretch, x, 2, use_reentrant=reentrant)
    finally:
        undo()
    y.backward()
    assert log == [("first", True), "run", "end", ("again", True), "run", "end"] and x.grad == 2
    assert (stock._checkpoint_hook, stock.CheckpointFunction.forward) == before
