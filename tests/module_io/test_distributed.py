"""Rules and captures under DDP and FSDP2, on two gloo processes."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import gradwire as gw
from tests.module_io.helpers import SIDES, grads
from tests.module_io.net import Net, block_edges, clamped, fields


def wrap(stack, model):
    if stack == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for unit in (model.block[0], model.last, model):
        fully_shard(unit, mesh=mesh)
    return model


def cases():
    rules = [("block.0", side) for side in SIDES] + [("block", "params")]
    ways = [(None, False), (None, True), (False, True), (True, False)]
    for stack, rule, way in itertools.product(["ddp", "fsdp"], rules, ways):
        yield stack, *rule, *way, False
    yield "ddp", "block.0", "outputs_for_params", None, False, True
    yield "fsdp", "block.0", "params", None, False, True


@pytest.mark.two_ranks
@pytest.mark.parametrize("stack, where, side, reentrant, attach_first, compiled", list(cases()))
def test_every_side_equals_the_mean_of_each_ranks_ruled_gradient(
    stack, where, side, reentrant, attach_first, compiled
):
    rank = torch.distributed.get_rank()
    model, xs = Net(reentrant), torch.randn(2, 2, 5, 3)  # rank, accumulation step
    twin, rule = copy.deepcopy(model), clamped(0.05)
    # A rule acts on each rank's own gradient, before the mean over ranks.
    for x in xs.flatten(0, 1):
        (twin.by_hand(x, side, rule).square().sum()).backward()
    want = {name: grad / 2 for name, grad in grads(twin).items()}

    wrapped = model if attach_first else wrap(stack, model)
    gw.rewrite(wrapped, where, **{side: gw.rules.clamp(-0.05, 0.05)})
    seen = gw.capture(wrapped, "block.0")
    wrapped = wrap(stack, model) if attach_first else wrapped
    run = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
    for step, x in enumerate(xs[rank]):
        with wrapped.no_sync() if stack == "ddp" and not step else nullcontext():
            run(x).square().sum().backward()
    assert_close(grads(model), want)
    edges = [block_edges(twin, x, side, rule) for x in xs[rank]]
    assert_close([fields(record) for record in seen.calls("block.0")], edges)


@pytest.mark.two_ranks
@pytest.mark.parametrize("make", [gw.rules.mask, gw.rules.scale, gw.rules.clamp])
def test_a_tensor_setting_is_of_the_whole_layer_under_tensor_parallelism(make):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    layer, x = torch.nn.Linear(2, 4), torch.randn(3, 2)
    setting = torch.tensor([1.0, 0.0, 0.0, 0.0])
    want = make(setting)(torch.full((3, 4), 0.5)).sum(0)
    parallelize_module(layer, init_device_mesh("cpu", (2,)), ColwiseParallel())
    with gw.rewrite(layer, outputs=make(setting)):
        (layer(x) / 2).sum().backward()
    assert_close(layer.bias.grad.full_tensor(), want)
