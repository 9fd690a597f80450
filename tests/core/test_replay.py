import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradwire.core.replay import carry


class Dial:
    """State that the model reads, and a segment that brings its value back."""

    now = 0

    def __init__(self, args, reentrant):
        self.then = Dial.now

    @contextmanager
    def rerun(self, args=()):
        before, Dial.now = Dial.now, self.then
        try:
            yield
        finally:
            Dial.now = before

    first_run = rerun


def stretch(x):
    return x * torch.tensor(Dial.now)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputation_gets_its_own_forwards_state(reentrant):
    xs, ys, undo = [torch.ones(1, requires_grad=True) for _ in "ab"], [], carry(Dial)
    for x, Dial.now in zip(xs, (2.0, 3.0), strict=True):
        ys.append(checkpoint(stretch, x, use_reentrant=reentrant))
    undo()
    Dial.now = 0.0
    sum(ys).backward()
    assert [x.grad for x in xs] == [2, 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_carrier_is_asked_once_and_its_segment_dies_with_the_graph(reentrant):
    def carrier(*start):
        segments.append(weakref.ref(segment := Dial(*start)))
        return segment

    segments, ys = [], []
    undos = [carry(carrier), carry(carrier), carry(lambda *_: None)]
    while undos:
        undos.pop()()
        ys.append(checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant))
    assert len(segments) == 2 and all(segment() for segment in segments)
    ys.clear()
    gc.collect()
    assert not any(segment() for segment in segments)
