"""`gw.backward` on two gloo processes."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from tests.per_loss.support import assert_gradients, expected_for, network, pairs_for, plain

pytestmark = [pytest.mark.two_ranks, pytest.mark.usefixtures("float64")]


def mean(each):
    return {k: None if g is None else sum(e[k] for e in each) / 2 for k, g in each[0].items()}


@pytest.mark.parametrize("given", ["wrapper", "module"])
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "gradient_as_bucket_view"])
def test_ranks_end_with_the_average(given, option):
    torch.manual_seed(0)
    model, data = network(), torch.randn(3, 2, 2, 8, 4)  # step, micro-batch, rank
    reference = copy.deepcopy(model)
    if option == "find_unused_parameters":
        model.unused = nn.Parameter(torch.ones(2))
    model[5].weight.register_hook(lambda grad: grad * 2)  # would fail on None
    wrapped = DistributedDataParallel(model, **({option: True} if option else {}))
    target = wrapped if given == "wrapper" else model
    for step in data:
        model.zero_grad()
        with wrapped.no_sync():
            gw.backward(target, pairs_for(wrapped(step[0, dist.get_rank()])))
        gw.backward(target, pairs_for(wrapped(step[1, dist.get_rank()])))
        expected = mean([expected_for(reference, x) for x in step.flatten(0, 1)])
        assert_gradients(model, expected | {"unused": None})


def test_a_gradient_penalty_with_a_scaler():
    def losses(critic, x):
        score = critic(x := x.clone().requires_grad_()).mean()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score, slope.square().sum()

    torch.manual_seed(0)
    model, data = network(), torch.randn(2, 8, 4)
    each = []
    for x in data:
        score, penalty = (plain(loss, model) for loss in losses(model, x))
        each.append({k: g + penalty[k] if k[0] == "3" else g for k, g in score.items()})
    wrapped, scaler = DistributedDataParallel(model), torch.amp.GradScaler("cpu", 4.0)
    for _ in range(2):
        model.zero_grad()
        score, penalty = losses(wrapped, data[dist.get_rank()])
        gw.backward(wrapped, [(score, ""), (penalty, "3")], scaler=scaler)
        assert_gradients(model, mean(each), times=4)


def test_a_head_that_no_loss_uses_does_not_hold_up_the_rest():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x).sum() for head in self]

    wrapped = DistributedDataParallel(model := Heads([nn.Linear(1, 1), nn.Linear(1, 1)]))
    for _ in range(2):
        gw.backward(wrapped, [(wrapped(torch.tensor([2.0 * dist.get_rank()]))[0], "0")])
    assert model[0].weight.grad.item() == 2 and model[1].weight.grad is None


def test_what_cannot_be_exact_is_refused():
    from torch.distributed.fsdp import fully_shard

    x, static, delayed, sharded = torch.randn(8, 4), network(), network(), network()
    late = {
        "delay_all_reduce_named_params": [("5.bias", delayed[5].bias)],
        "param_to_hook_all_reduce": delayed[0].weight,
    }
    wrapped = DistributedDataParallel(static, static_graph=True)
    with pytest.raises(gw.GradwireError, match="static_graph"):
        gw.backward(static, pairs_for(wrapped(x)))
    wrapped = DistributedDataParallel(delayed, **late)
    with pytest.raises(gw.GradwireError, match="delay_all_reduce"):
        gw.backward(wrapped, pairs_for(wrapped(x)))
    fully_shard(sharded, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    with pytest.raises(gw.GradwireError, match="FSDP"):
        gw.backward(sharded, pairs_for(sharded(x)))
