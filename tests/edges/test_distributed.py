"""Rules and captures under DDP and FSDP2, on two gloo processes."""

import copy
import itertools
from contextlib import nullcontext

import torch
from torch.testing import assert_close

import gradwire as gw
from tests.edges.helpers import SIDES, grads
from tests.edges.net import Net, block_edges, clamped, fields
from tests.ranks import on_two_ranks


def wrap(stack, model):
    if stack == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for unit in (model.block[0], model.last, model):
        fully_shard(unit, mesh=mesh)
    return model


def whole(model):
    return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in grads(model).items()}


def check(rank, stack, where, side, reentrant=None, attach_first=False, compiled=False):
    torch.manual_seed(0)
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
    assert_close(whole(model), want)
    edges = [block_edges(twin, x, side, rule) for x in xs[rank]]
    assert_close([fields(record) for record in seen.calls("block.0")], edges)


def cases():
    rules = [("block.0", side) for side in SIDES] + [("block", "params")]
    ways = [(None, False), (None, True), (False, True), (True, False)]
    for stack, rule, way in itertools.product(["ddp", "fsdp"], rules, ways):
        yield stack, *rule, *way
    yield "ddp", "block.0", "outputs_for_params", None, False, True
    yield "fsdp", "block.0", "params", None, False, True


def work():
    for case in cases():
        try:
            check(torch.distributed.get_rank(), *case)
        except Exception as error:
            error.add_note(f"In the case {case}")
            raise


def test_every_side_equals_the_mean_of_each_ranks_ruled_gradient():
    on_two_ranks(work)
