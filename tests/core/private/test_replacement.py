import sys
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gradwire.core.private.replacement import ASSIGN, CONVERT, LOAD, is_fsdp_managed, reshard
from gradwire.core.shards import is_sharded


def model():
    return nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))


def test_conversions_and_loads_go_through_the_instance():
    net, converted, loads = model(), [], []
    for layer in net:
        vars(layer)[CONVERT] = converted.append
        vars(layer)[LOAD] = lambda state, prefix, *args: loads.append((prefix, args[2]))
    net.double().to_empty(device="cpu")
    missing = net.load_state_dict(net.state_dict()).missing_keys
    assert len(converted) == 4 and [prefix for prefix, _ in loads] == ["0.", "1."]
    assert all(keys is missing for _, keys in loads)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fully_shard_announces_its_parameters_and_can_be_resharded(mesh):
    from torch.distributed.fsdp import fully_shard

    net, seen = model(), []
    vars(net[0])[ASSIGN] = partial(nn.Module.__setattr__, net[0])
    with register_module_parameter_registration_hook(
        lambda module, _, p: seen.append((module, is_sharded(p), is_fsdp_managed(module)))
    ):
        fully_shard(net, mesh=mesh)
    assert (net[0], True, False) in seen and is_fsdp_managed(net[0])
    with torch.no_grad():
        net(torch.ones(2))
    assert not is_sharded(net[0].weight)
    reshard(net[0])
    assert is_sharded(net[0].weight)
