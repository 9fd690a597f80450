import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gradwire.core.private.watching import BackwardEnd, is_last_hook, undispatched


def test_a_dispatch_mode_does_not_see_undispatched_ops():
    seen, x = [], torch.ones(2)

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Log():
        with undispatched():
            assert x.sum().item() == 2
        x.neg()
    assert seen == [torch.ops.aten.neg.default]


def test_the_last_hook_runs_last():
    x, ran = torch.ones(1, requires_grad=True), []
    handles = [x.register_hook(lambda _, i=i: ran.append(i)) for i in range(2)]
    x.sum().backward()
    assert ran == [0, 1]
    assert [is_last_hook(x, handle.id) for handle in handles] == [False, True]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_end_is_that_of_the_outermost_backward(depth):
    x, events, waits = torch.ones(1, requires_grad=True), [], []
    x.register_hook(lambda _: events.append("leaf"))

    def body(x, depth):
        if depth:
            return checkpoint(body, x * 2, depth - 1, use_reentrant=True)
        y = x * 2
        if y.requires_grad:
            y.register_hook(
                lambda _: waits.append(BackwardEnd.schedule(lambda: events.append("end")))
            )
        return y

    loss = body(x, depth).sum()
    loss.backward()
    assert events == ["leaf", "end"]
    assert [wait() for wait in waits] == [None]


def test_a_backward_that_raises_drops_the_wait():
    x, events, waits = torch.ones(1, requires_grad=True), [], []
    y = x * 2
    y.register_hook(lambda _: waits.append(BackwardEnd.schedule(lambda: events.append("end"))))
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert (events, waits[0]()) == ([], None)
