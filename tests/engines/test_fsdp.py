"""`clip` and `combine` under FSDP2, and the refusals under the older FSDP, on two ranks."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradwire as gw
from tests.engines import one_process as one
from tests.engines.parallel_models import Net
from tests.example_gradients import reference

pytestmark = [pytest.mark.two_ranks, pytest.mark.usefixtures("float64")]


def sharded(variant=""):
    plain, mesh = Net(12), init_device_mesh("cpu", (2,))
    plain.head.weight = plain.embed.weight
    model = copy.deepcopy(plain)
    if variant == "checkpoint":
        model.up = checkpoint_wrapper(model.up)
    for unit in (model.up, model.down, *([] if variant == "root not sharded" else [model])):
        fully_shard(unit, mesh=mesh, reshard_after_forward=variant != "kept gathered")
    return plain, model, slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def each_example(plain, ids):
    return one.by_example(plain, lambda run: run(ids).sin().sum((1, 2)), len(ids))


def clipped(gradients):
    return one.weighted(gradients, (5 / one.flat(gradients).norm(dim=1)).clamp(max=1))


def assert_gradients(model, expected):
    found = [one.whole(parameter.grad) for parameter in model.parameters()]
    torch.testing.assert_close(dict(zip(expected, found, strict=True)), expected)


@pytest.mark.parametrize("variant", ["", "checkpoint", "kept gathered"])
def test_clip(variant):
    plain, model, own = sharded(variant)
    probe = gw.per_example(model)
    for _ in range(3):
        ids = torch.randint(11, (4, 5))
        with probe.batch(clip=5.0, squares=True, project=6) as each:
            loss = model(ids[own]).sin().sum()
        loss.backward()
        gradients = each_example(plain, ids)
        mine = {name: stack[own] for name, stack in gradients.items()}
        torch.testing.assert_close(each.projections, reference.projections(mine, 6))
        torch.testing.assert_close(each.squares, reference.squares(mine))
        torch.testing.assert_close(each.norms, one.flat(gradients).norm(dim=1)[own])
        expected = {name: grad / 2 for name, grad in clipped(gradients).items()}
        assert_gradients(model, expected)
        one.step(model)
        one.step_by(plain, expected)


def test_clip_reaches_parameters_in_no_unit():
    plain, model, _ = sharded("root not sharded")
    probe = gw.per_example(model)
    for _ in range(2):
        with probe.batch(clip=5.0):
            model(ids := torch.randint(11, (4, 5))).sin().sum().backward()
        assert_gradients(model, clipped(each_example(plain, ids)))
        model.zero_grad()


def test_combine_in_a_region_with_accumulation():
    plain, model, own = sharded()
    probe = gw.per_example(model, gw.out_features("up", [0, 1, 2]))
    masks = one.full_masks(plain, {})
    masks["up.weight"][:3] = masks["up.bias"][:3] = True
    for _ in range(2):
        parts = []
        for is_last in (False, True):
            ids = torch.randint(11, (4, 5))
            model.set_requires_gradient_sync(is_last)
            with probe.batch(combine=lambda gram: gram.sum(1)):
                model(ids[own]).sin().sum().backward()
            for of_rank in ids.chunk(2):
                gradients = each_example(plain, of_rank)
                rows = one.flat({name: g * masks[name] for name, g in gradients.items()})
                parts.append(one.routed(gradients, masks, (rows @ rows.T).sum(1), [1, 1]))
        assert_gradients(model, {name: sum(part[name] for part in parts) / 2 for name in masks})
        model.zero_grad()


def test_clip_leaves_held_entries_out_and_adds_no_collective():
    plain, model, own = sharded()
    ids = torch.randint(11, (4, 5))
    with one.Collectives() as usual:
        model(ids[own]).sin().sum().backward()
    model.zero_grad()
    with gw.freeze(model, gw.out_features("up", [0, 1])), gw.per_example(model) as probe:
        with one.Collectives() as seen, probe.batch(clip=5.0):
            model(ids[own]).sin().sum().backward()
        gradients = each_example(plain, ids)
        gradients["up.weight"][:, :2] = gradients["up.bias"][:, :2] = 0
        assert_gradients(model, {name: grad / 2 for name, grad in clipped(gradients).items()})
    assert usual.names and sorted(seen.names) == sorted(usual.names)


def test_clip_refuses_autograd_grad():
    _, model, _ = sharded("kept gathered")
    with gw.per_example(model).batch(clip=5.0):
        loss = model(torch.randint(11, (2, 5))).sin().sum()
    with pytest.raises(gw.RoutingError, match=r"Call backward\(\)"):
        torch.autograd.grad(loss, [model.head.bias])


def test_the_watcher_sees_clipped_gradients():
    plain, model, own = sharded()
    with gw.watch(model) as watcher, gw.per_example(model) as probe:
        for _ in range(2):
            with probe.batch(clip=5.0):
                model((ids := torch.randint(11, (4, 5)))[own]).sin().sum().backward()
    expected = torch.nn.utils.get_total_norm(clipped(each_example(plain, ids[own])).values())
    report = watcher.report()
    assert (report.steps, report.total_grad_norm) == (2, pytest.approx(float(expected)))


def older(model, use_orig_params=True):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


@pytest.mark.parametrize("side", ["params", "outputs_for_params"])
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_the_older_fsdp_refuses_rules_for_parameters(side, use_orig_params):
    gw.rewrite(model := two_layers(), "0", **{side: gw.rules.block()})
    with pytest.raises(gw.RuleError, match=r"'0'.*FullyShardedDataParallel"):
        older(model, use_orig_params)(torch.randn(2, 4))


def test_the_older_fsdp_takes_rules_and_captures_of_activations():
    model, x = two_layers(), torch.randn(2, 4)
    arriving = model[2].weight.detach().sum(0).expand(2, 4)
    expected = (3 * arriving * (1 - model[:2](x).detach() ** 2)) @ model[0].weight.detach()
    with gw.rewrite(model, "1", outputs=gw.rules.scale(3)), gw.capture(model, "2") as seen:
        older(model)(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, expected)
    torch.testing.assert_close(seen["2"].grad_input, arriving)


@pytest.mark.parametrize("use", [gw.freeze, gw.prune, gw.isolate, gw.per_example])
def test_the_older_fsdp_refuses_regions(use):
    with pytest.raises(gw.GradwireError, match="FullyShardedDataParallel"):
        use(older(two_layers()), gw.in_features(nn.Linear, [0, 1]))


def test_the_older_fsdp_refuses_private_training():
    sgd = torch.optim.SGD((model := older(two_layers())).parameters(), 1)
    with pytest.raises(gw.GradwireError, match="FullyShardedDataParallel"):
        gw.private(model, sgd, clip=1, noise=1, expected_batch_size=2)


def test_the_watcher_says_what_the_older_fsdp_hides():
    with gw.watch(model := two_layers()) as watcher:
        older(model)(torch.randn(2, 4)).sum().backward()
    assert any("FullyShardedDataParallel" in note for note in watcher.report().notes)
