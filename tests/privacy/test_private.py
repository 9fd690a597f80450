"""DP-SGD's formula, against plain autograd and against Opacus."""

import copy
import gc

import pytest
import torch
from torch import distributed as dist
from torch import nn

import gradwire as gw
from tests.engines.one_process import whole
from tests.example_gradients.reference import by_example, flat
from tests.routing.reference import assert_same, compiled_routing, mlp, score
from tests.routing.zoo import MOE, hf
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("float64")
CLIP, SIZE = 0.3, 5


def attach(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1.0)
    options = {"clip": CLIP, "noise": 0, "expected_batch_size": SIZE} | options
    return gw.private(model, optimizer, **options), optimizer


def step_by_hand(plain, losses, noise=0, generator=None):
    stacks = by_example(plain, losses)
    weights = (CLIP / flat(stacks).norm(dim=1)).clamp(max=1)
    with torch.no_grad():
        for name in stacks:
            parameter = plain.get_parameter(name)
            drawn = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
            parameter -= (torch.tensordot(weights, stacks[name], 1) + noise * CLIP * drawn) / SIZE


def assert_weights(model, plain, rtol=1e-9):
    found = [whole(parameter).detach() for parameter in model.parameters()]
    expected = {name: parameter.detach() for name, parameter in plain.named_parameters()}
    assert_same(dict(zip(expected, found, strict=True)), expected, rtol)


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("zeroes", [False, True])
def test_noise_is_added_once_to_all_micro_batches(zeroes):
    plain, generator = mlp(), seeded()
    model = copy.deepcopy(plain)
    private, optimizer = attach(model, noise=1.5, generator=seeded())
    for size in (7, 2, 4):
        x = torch.randn(size, 4)
        for part in x.split(3):
            with private.batch() as batch:
                batch.backward(score(model(part)))
        optimizer.step()
        if zeroes:
            optimizer.zero_grad(set_to_none=False)
        step_by_hand(plain, lambda m, x=x: score(m(x)), 1.5, generator)
        assert_weights(model, plain)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def test_an_optimizer_that_wraps_another_and_a_layer_that_is_frozen_later():
    plain = mlp()
    model = copy.deepcopy(plain)
    private, optimizer = attach(model, Wrapper(torch.optim.SGD(model.parameters(), 1.0)))
    for _ in range(2):
        with private.batch() as batch:
            batch.backward(score(model(x := torch.randn(3, 4))))
        optimizer.step()
        step_by_hand(plain, lambda m, x=x: score(m(x)))
        assert_weights(model, plain)
        for each in (model, plain):
            each[0].requires_grad_(False)


@pytest.mark.parametrize("runs_batch", [False, True])
def test_a_step_without_examples_is_noise(runs_batch):
    model, moves = nn.Linear(200, 200), []
    private, optimizer = attach(model, noise=2)
    for _ in range(2):
        before = model.weight.detach().clone()
        torch.manual_seed(0)
        if runs_batch:
            with private.batch() as batch:
                batch.backward(model(torch.empty(0, 200)).sum(1))
        optimizer.step()
        moves.append((model.weight.detach() - before).flatten())
        assert moves[-1].std().item() == pytest.approx(2 * CLIP / SIZE, rel=0.03)
    assert torch.cosine_similarity(*moves, 0).abs() < 0.04


def test_the_default_noise_does_not_follow_the_global_seed_and_needs_no_reference():
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        optimizer = attach(model, noise=1)[1]
        gc.collect()
        optimizer.step()
        weights.append(model.weight.detach())
    assert (weights[0] != weights[1]).all()


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_a_scaler_with_accumulation_and_an_overflow(fused):
    plain, generator = mlp().float(), seeded()
    model, scaler = copy.deepcopy(plain), torch.amp.GradScaler(DEVICE, 1024)
    sgd = torch.optim.SGD(model.parameters(), 1.0, fused=fused)
    private, optimizer = attach(model, sgd, noise=0 if fused else 1, generator=seeded())
    for factor in (1, 1e38, 1):
        x = torch.randn(4, 4).float()
        optimizer.zero_grad()
        for part in x.split(2):
            with private.batch() as batch:
                batch.backward(scaler.scale(score(model(part)) * factor))
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            torch.set_default_dtype(torch.float32)
            step_by_hand(plain, lambda m, x=x: score(m(x)), 0 if fused else 1, generator)
        assert_weights(model, plain, 1e-5)
    assert scaler.get_scale() == 512


@pytest.mark.cpu
def test_a_fused_optimizer_gets_noise_of_the_right_size():
    model, scaler = nn.Linear(200, 200).float(), torch.amp.GradScaler("cpu")
    private, sgd = attach(model, torch.optim.SGD(model.parameters(), 1.0, fused=True), noise=2)
    before = model.weight.detach().clone()
    with private.batch() as batch:
        batch.backward(scaler.scale(model(torch.randn(2, 200).float()).sum(1)))
    scaler.step(sgd)
    assert (model.weight - before).std().item() == pytest.approx(2 * CLIP / SIZE, rel=0.03)


def next_token_losses(model, ids):
    mask = (ids != 3).long()
    mask[:, 0] = 1
    logits = model(ids, attention_mask=mask).logits[:, :-1]
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none")
    return (losses * mask[:, 1:]).sum(1) / mask.sum(1)


MODELS = {
    "gpt2": lambda: hf("gpt2"),
    "llama": lambda: hf("llama"),
    **{
        f"mixtral, {way}": lambda way=way: hf("mixtral", experts_implementation=way, **MOE).float()
        for way in ("eager", "batched_mm", "grouped_mm")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_language_models(name):
    if "grouped_mm" in name and torch.__version__ < "2.11":
        pytest.skip("transformers then reads the activations' pointers, which gw.private refuses")
    plain = MODELS[name]().eval()
    model = copy.deepcopy(plain)
    private, optimizer = attach(model)
    for size in (3, 6):
        ids = torch.randint(3, 12, (size, 6))
        with private.batch() as batch:
            batch.backward(next_token_losses(model, ids))
        optimizer.step()
        step_by_hand(plain, lambda m, ids=ids: next_token_losses(m, ids))
        assert_weights(model, plain, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "gpt2", "mixtral, eager"])
def test_removing_an_example_changes_the_sum_by_at_most_clip(name):
    model = mlp() if name == "mlp" else MODELS[name]().eval()
    private, _ = attach(model)

    def clipped_sum(x):
        model.zero_grad()
        with private.batch() as batch:
            batch.backward(score(model(x)) if name == "mlp" else next_token_losses(model, x))
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        return torch.cat([grad.flatten() for grad in grads])

    changes = []
    for seed in range(30 if name == "mlp" else 5):
        torch.manual_seed(seed)
        size = 2 + seed % 5
        x = torch.randn(size, 4) if name == "mlp" else torch.randint(3, 12, (size, 7))
        gone = int(torch.randint(size, ()))
        if name == "mlp":
            x[gone] *= [1, 1e-3, 1e6, 1e200, torch.inf, torch.nan][seed % 6]
        changes.append((clipped_sum(x) - clipped_sum(x[torch.arange(size) != gone])).norm())
    assert torch.stack(changes).max().item() == pytest.approx(CLIP, rel=1e-5)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_equals_opacus_and_the_accountants_agree():
    from opacus import PrivacyEngine
    from opacus.accountants import RDPAccountant

    layers = nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 2)
    data = torch.utils.data.TensorDataset(torch.randn(20, 3, 5))
    for noise in (0, 1.1):
        model, accountant, engine = (
            nn.Sequential(*copy.deepcopy(layers)),
            RDPAccountant(),
            PrivacyEngine(accountant="rdp"),
        )
        twin = copy.deepcopy(model)
        wrapped, theirs, loader = engine.make_private(
            module=twin,
            optimizer=torch.optim.Adam(twin.parameters(), 0.01),
            data_loader=torch.utils.data.DataLoader(data, SIZE),
            noise_multiplier=noise,
            max_grad_norm=CLIP,
        )
        options = {"noise": noise, "accountant": accountant, "sample_rate": loader.sample_rate}
        private, ours = attach(model, torch.optim.Adam(model.parameters(), 0.01), **options)
        for (x,) in loader:
            theirs.zero_grad()
            score(wrapped(x)).mean().backward()
            theirs.step()
            with private.batch() as batch:
                batch.backward(score(model(x)))
            ours.step()
        if not noise:
            assert_weights(model, twin, 1e-5)  # Opacus adds 1e-6 to each norm
    assert accountant.history == engine.accountant.history == [(1.1, 0.25, 4)]
    assert accountant.get_epsilon(1e-5) == engine.get_epsilon(1e-5)


def wrapped(model, engine):
    if engine == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_batch(private, model, x, syncs):
    with private.batch() as batch:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model.require_backward_grad_sync = syncs  # as `no_sync` sets it
        else:
            model.set_requires_gradient_sync(syncs)
        batch.backward(score(model(x)))


@pytest.mark.two_ranks
@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
def test_two_ranks_equal_one_process(engine):
    plain, generator, rank = mlp(), seeded(0), dist.get_rank()
    model = wrapped(copy.deepcopy(plain), engine)
    private, optimizer = attach(model, noise=1.5, generator=seeded(rank))
    with private:
        for sizes in ([2, 1, 3, 2], [0, 0, 1, 2], [1, 1, 1, 0]):
            x = torch.randn(sum(sizes), 4)
            for n, part in enumerate(x.split(sizes)[2 * rank : 2 * rank + 2]):
                run_batch(private, model, part, syncs=n == 1 or len(x) == 3)
            optimizer.step()
            step_by_hand(plain, lambda m, x=x: score(m(x)), 1.5, generator)
            assert_weights(model, plain)
        run_batch(private, model, x, syncs=False)
        with pytest.raises(gw.GradwireError, match="not exchanged"):
            optimizer.step()


@pytest.mark.two_ranks
def test_ranks_that_it_knows_nothing_of_are_refused():
    with attach(mlp())[0] as private, pytest.raises(gw.GradwireError, match="Pass the Distrib"):
        run_batch(private, private.model, None, True)


@pytest.mark.two_ranks
def test_a_forward_that_goes_past_ddp_is_refused():
    private, optimizer = attach(ddp := wrapped(mlp(), "DDP"))
    with private, pytest.raises(gw.GradwireError, match="not exchanged"):
        with private.batch() as batch:
            batch.backward(score(ddp.module(torch.randn(2, 4))))
        optimizer.step()


@pytest.mark.two_ranks
def test_tensor_parallelism():
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    plain, generator = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), seeded(0)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model = parallelize_module(copy.deepcopy(plain), mesh, plan)
    private, optimizer = attach(model, noise=1, generator=seeded(dist.get_rank()))
    with private:
        for _ in range(2):
            with private.batch() as batch:
                batch.backward(score(model(x := torch.randn(3, 4))))
            optimizer.step()
            step_by_hand(plain, lambda m, x=x: score(m(x)), 1, generator)
            assert_weights(model, plain)


@pytest.mark.slow
@compiled_routing
def test_a_compiled_model_is_refused_with_advice_that_works():
    plain, x = mlp(), torch.randn(3, 4)
    compiled = torch.compile(model := copy.deepcopy(plain), backend="eager", fullgraph=True)
    private, optimizer = attach(compiled)
    with pytest.raises(Exception, match="force_eager"), private.batch() as batch:
        batch.backward(score(compiled(x)))
    with torch.compiler.set_stance("force_eager"), private.batch() as batch:
        batch.backward(score(compiled(x)))
    optimizer.step()
    step_by_hand(plain, lambda m: score(m(x)))
    assert_weights(model, plain)
