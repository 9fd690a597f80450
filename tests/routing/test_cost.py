"""Time and memory grow with the work. These tests count lines, ops and bytes, and time nothing."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.routing.reference import assert_same, gradients, per_region, regions_of, score

HALF = torch.tensor([True, False, True, False])


def lines_run(function):
    """Count the lines of gradwire's source that a call runs."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += event == "line"
        return trace if "gradwire" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


class Stack(nn.ModuleList):
    def __init__(self, depth, call):
        super().__init__(nn.Linear(4, 4) for _ in range(depth))
        self.call = call

    def forward(self, x):
        kept = []
        for layer in self:
            kept.append(x := self.call(layer, x))
        return torch.stack(kept).sum(0)


def _added_in_place(layer, x):
    z = torch.zeros_like(x)
    z += layer(x)
    return z


CALLS = {
    "plain": lambda layer, x: layer(x).tanh(),
    "in place": _added_in_place,
    "checkpoints": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "unseen code": lambda layer, x: gw.mark_examples(torch.vmap(torch.sin)(layer(x)), 0),
}


@pytest.mark.parametrize("region", ["1", ""])
@pytest.mark.parametrize("call", CALLS)
def test_a_step_is_linear_in_depth(call, region):
    def cost(depth):
        model = Stack(depth, CALLS[call])
        router = gw.route(model, {"r": region})

        def step():
            with router.batch({"r": HALF}):
                loss = model(torch.randn(4, 4)).sum()
            loss.backward()

        return lines_run(step)

    assert cost(100) <= 11 * cost(10)


def test_setting_up_is_linear_in_the_number_of_regions():
    def cost(depth):
        model = Stack(depth, None)
        return lines_run(lambda: gw.route(model, {f"r{n}": str(n) for n in range(depth)}))

    assert cost(100) <= 11 * cost(10)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("count", [2, 300])
def test_an_embedding_split_by_rows_takes_one_backward(count):
    model, ids = nn.Embedding(600, 3), torch.randint(600, (4, 50))
    owner = torch.randperm(600)[:, None].expand(-1, 3) % count
    masks = {str(n): {"weight": owner == n} for n in range(count)}
    weights = {name: torch.randn(4) * (torch.rand(4) < 0.5) for name in masks}
    expected, seen = per_region(model, lambda m: score(m(ids)), masks, weights), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with gw.route(model, regions_of(model, masks)).batch(weights):
        loss = score(model(ids)).sum()
    with Spy():
        loss.backward()
    assert_same(gradients(model), expected)
    assert sum("embedding" in name for name in seen) == 1


def _bytes_alive():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.layout is torch.strided]
    storages = [
        t.untyped_storage() for t in tensors if t.is_cpu and not torch._is_functional_tensor(t)
    ]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_regions_that_share_a_parameter_cost_a_byte_for_each_entry_at_most():
    model, labels = nn.Linear(512, 512, bias=False), torch.randint(20, (512, 512))
    scattered = {str(k): gw.entries("weight", lambda _, k=k: labels == k) for k in range(20)}
    cross = {"cross": [gw.out_features("", [0]), gw.in_features("", [0])], "rest": gw.REST}
    for regions, most in ((scattered, 1.01), (cross, 0.01)):
        before = _bytes_alive()
        with gw.route(model, regions):
            assert _bytes_alive() - before <= most * model.weight.numel()


@pytest.mark.parametrize("hold_idle", [False, True])
def test_a_dropped_model_is_freed(hold_idle):
    model = nn.Linear(4, 4)
    with gw.route(model, {"all": gw.REST}, hold_idle=hold_idle).batch({"all": HALF}):
        model(torch.randn(4, 4)).sum().backward()
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None
