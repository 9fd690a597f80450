import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from gradwire.torch_compat import dtensor, fsdp
from gradwire.torch_compat.autograd import is_node_of

pytestmark = pytest.mark.two_ranks


def test_the_nodes_of_conversions():
    mesh = init_device_mesh("cpu", (2,))
    whole = DTensor.from_local(torch.ones(3, 2, requires_grad=True), mesh, [Shard(1)])
    assert is_node_of(whole.grad_fn, dtensor.from_local_function())
    assert dtensor.source_layout(whole.grad_fn) is None
    part = whole.to_local()  # in torch 2.9, a node dies with its tensor
    assert dtensor.source_layout(part.grad_fn) == (mesh, (Shard(1),), (3, 4))
    term = whole.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    assert dtensor.source_layout(term.grad_fn)[1] == (Partial(),)


def test_ranks_share_a_store():
    dtensor.default_store().set(f"test/{dist.get_rank()}", "")
    dist.barrier()
    assert dtensor.default_store().check(["test/0", "test/1"])
    assert not dtensor.default_store().check(["test/0", "test/2"])


def test_the_mesh_of_a_gathered_parameter():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    fully_shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"])
    expected = {(model[0], "weight"): mesh["tp"], (model[1], "weight"): None}
    assert fsdp.gathered_meshes(model) == expected
    assert not fsdp.defers_all_reduce(model)
    model.set_requires_all_reduce(False)
    assert fsdp.defers_all_reduce(model)


def test_the_two_kinds_of_fsdp_are_told_apart():
    older, newer = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))
    FullyShardedDataParallel(older, device_id=torch.device("cpu"))
    fully_shard(newer, mesh=init_device_mesh("cpu", (2,)))
    assert fsdp.in_older_fsdp(older) and not fsdp.in_older_fsdp(newer[0])
