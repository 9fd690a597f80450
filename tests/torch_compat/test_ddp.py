import sys

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradwire.torch_compat.ddp import ddp_of_node, reduces_from_inside_backward


@pytest.mark.slow
def test_a_wrapper_is_found_from_its_outputs(monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    wrapper = DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=True)
    out = wrapper(torch.ones(1))
    assert ddp_of_node(out.grad_fn) is wrapper and ddp_of_node(out.sum().grad_fn) is None
    assert not reduces_from_inside_backward(wrapper)
