import inspect
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule

from gradwire.core.private import modules


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper])
def test_wrappers_are_seen_through(wrap):
    inner = nn.Sequential(nn.Linear(1, 1))
    assert modules.wrapped_by(wrap(inner)) is inner and modules.wrapped_by(inner) is None


def test_ddp_is_seen_through(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        inner = nn.Linear(1, 1)
        assert modules.wrapped_by(nn.parallel.DistributedDataParallel(inner)) is inner
    finally:
        torch.distributed.destroy_process_group()


def test_own_members_are_live_and_keep_repeats():
    layer = nn.Linear(1, 1, bias=False)
    parameters, children = modules.own_parameters(layer), nn.Sequential(layer, layer)
    layer.weight = nn.Parameter(torch.ones(1, 1))
    assert parameters["weight"] is layer.weight and parameters["bias"] is None
    assert modules.own_children(children) == {"0": layer, "1": layer}


def test_fsdp_units_are_recognised():
    # `fully_shard` gives a module a class made in this way.
    unit = type("FSDPLinear", (FSDPModule, nn.Linear), {})
    assert modules.is_fsdp_unit(object.__new__(unit))
    assert not modules.is_fsdp_unit(nn.Linear(1, 1))


def test_data_parallel_replicates_through_a_method():
    assert type(getattr(nn.ReLU(), modules.REPLICATE)()) is nn.ReLU
    assert f".{modules.REPLICATE}()" in inspect.getsource(nn.parallel.replicate)
