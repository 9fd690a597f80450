"""Two gloo processes on loopback, against one process with the hold written by hand."""

import contextlib
import itertools

import pytest
import torch
from torch import distributed as dist
from torch import nn

import gradwire as gw
from gradwire.core.optimizers.hooks import keep_still
from gradwire.core.tensors.entry_mask import EntryMask
from tests.holding import support as s

pytestmark = pytest.mark.two_ranks


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gather(model):
    return {name: whole(p) for name, p in model.state_dict().items()}


def fsdp(model, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def compiled_fsdp(model):
    return torch.compile(fsdp(model), backend="aot_eager")


def half(seed):
    return s.batch(seed).chunk(2)[dist.get_rank()]


def backward(forward, step, shared):
    """Accumulate two batches, on this rank's half of each or on the whole."""
    for part in range(2):
        if hasattr(forward, "set_requires_gradient_sync"):
            forward.set_requires_gradient_sync(part == 1)
        quiet = part == 0 and hasattr(forward, "no_sync")
        with forward.no_sync() if quiet else contextlib.nullcontext():
            forward((half if shared else s.batch)(2 * step + part)).square().mean().backward()


@pytest.mark.parametrize(
    ("wrap", "hold", "early"),
    [
        *itertools.product([ddp, fsdp], [gw.freeze, gw.prune, gw.ablate], [True, False]),
        (compiled_fsdp, gw.freeze, True),
    ],
)
def test_training_matches(wrap, hold, early):
    model, reference = s.mlp(), s.mlp()
    start = s.values(model)
    expected = start if hold is gw.freeze else s.zeros(model)
    handle = hold(model, s.region()) if early else None
    forward = wrap(model)
    handle = handle or hold(forward, s.region())
    s.put_by_hand(reference, expected)
    optimizer, plain = s.adamw(model), s.adamw(reference)
    for step in range(3):
        backward(forward, step, shared=True)
        backward(reference, step, shared=False)
        s.mask_by_hand(reference)
        for p, q in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(whole(p.grad), q.grad)
        for each, its_optimizer in ((model, optimizer), (reference, plain)):
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            its_optimizer.step()
            its_optimizer.zero_grad()
        s.put_by_hand(reference, expected)
    torch.testing.assert_close(now := gather(model), s.values(reference))
    assert all(s.same_bits(now[n][mask], expected[n][mask]) for n, mask in s.masks().items())
    handle.remove()
    now, expected = gather(model), s.zeros(reference) if hold is gw.prune else start
    assert all(s.same_bits(now[n][mask], expected[n][mask]) for n, mask in s.masks().items())


def test_ablation_between_evaluations():
    """After a forward without a backward, the root still shows gathered copies."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = fsdp(s.mlp(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    with torch.no_grad():
        before = model(s.batch())
        with gw.ablate(model[2], gw.out_features("", [0, 2])):
            assert (model(s.batch()) == 0).all(0).tolist() == [True, False, True]
        assert torch.equal(model(s.batch()), before)
    torch.testing.assert_close(gather(model), s.values(s.mlp()), rtol=0, atol=0)


def test_sharded_checkpoints():
    model, other = fsdp(s.mlp()), fsdp(s.mlp(1))
    with gw.ablate(model, s.region()) as hold:
        model.load_state_dict(other.state_dict())
        state = hold.state_dict()
        assert not any(gather(model)[name][mask].any() for name, mask in s.masks().items())
    torch.testing.assert_close(gather(model), gather(other), rtol=0, atol=0)
    with gw.ablate(plain := s.mlp(2), gw.out_features("0", [])) as hold:
        hold.load_state_dict(state)
    s.assert_held(plain, s.values(s.mlp(1)))


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_dynamic_sparsity(wrap):
    model, reference = s.mlp(), s.mlp()
    forward = wrap(model)
    optimizer = s.adamw(model)
    backward(forward, 0, shared=True)
    optimizer.step()
    optimizer.zero_grad()
    with gw.prune(forward, s.region()) as hold:
        reference.load_state_dict(gather(model))
        with hold.dense_gradients() as dense:
            backward(forward, 1, shared=True)
        backward(reference, 1, shared=False)
        for name, p in reference.named_parameters():
            torch.testing.assert_close(whole(dense[name]), p.grad)
        hold.update(gw.entries("0.weight", lambda p: p > 0))
        mask, momentum = reference[0].weight > 0, optimizer.state[model[0].weight]["exp_avg"]
        assert torch.equal(whole(momentum) == 0, s.masks()["0.weight"])
        optimizer.step()
        assert not whole(model[0].weight)[mask].any()


def test_an_empty_shard_and_a_column_shard():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for rows, dim in ((1, 0), (3, 1)):
        for region in (gw.in_features("", [1, 2]), gw.entries("weight", torch.eye(rows, 4))):
            torch.manual_seed(0)
            layer = nn.Linear(4, rows, bias=False)
            fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _, dim=dim: Shard(dim))
            start = whole(layer.weight)
            with gw.ablate(layer, region):
                mask = whole(layer.weight) == 0
                layer(half(0)).sum().backward()
                s.adamw(layer).step()
            assert mask.any() and torch.equal(whole(layer.weight) == start, mask)


def test_idle_entries_and_their_state():
    model = fsdp(s.mlp())
    optimizer, weight, mask = s.adamw(model), model[0].weight, s.masks()["0.weight"]
    backward(model, 0, shared=True)
    optimizer.step()
    tensors = weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]
    before = list(map(whole, tensors))
    undo = keep_still(lambda ids: [(weight, EntryMask((5, 4), None, mask))])
    optimizer.step()
    undo()
    assert all(torch.equal(whole(t) == b, mask) for t, b in zip(tensors, before, strict=True))


def test_a_pending_sharded_gradient_comes_back():
    model = fsdp(s.mlp())
    backward(model, 0, shared=True)
    before = [whole(p.grad) for p in model.parameters()]
    first, second = gw.freeze(model, s.region()), gw.freeze(model, gw.out_features("0", [0, 4]))
    first.remove()
    assert not whole(model[0].weight.grad)[[0, 4]].any()
    second.remove()
    torch.testing.assert_close([whole(p.grad) for p in model.parameters()], before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_older_fsdp_is_refused(use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = s.mlp()
    with gw.freeze(model[0], gw.out_features("", [0])):
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        wrapped = FullyShardedDataParallel(model, **options)
        with pytest.raises(gw.GradwireError, match="flat buffer"):
            s.adamw(wrapped).step()
    with pytest.raises(gw.GradwireError, match="flat buffer"):
        gw.freeze(wrapped, "")


def test_a_module_that_is_added_before_sharding():
    model = s.mlp()
    with gw.freeze(model, gw.complement("0")):
        before = s.values(model.append(nn.Linear(3, 3)))
        s.train(fsdp(model), s.adamw(model))
        assert torch.equal(whole(model[3].weight), before["3.weight"])


def test_an_unrelated_sharded_model_trains_beside_a_held_one():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    held, other = (fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2))
    expected = other.weight.full_tensor().detach() - 2
    with gw.prune(held, gw.in_features("", [1])):
        for model in (held, other):
            model(torch.ones(2, 4)).sum().backward()
        torch.optim.SGD(other.parameters(), 1).step()
    torch.testing.assert_close(other.weight.full_tensor(), expected)
