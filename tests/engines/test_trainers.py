"""The trainers' integrations under DeepSpeed and FSDP2, on two ranks."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.engines import zero
from tests.routing.reference import per_region

pytestmark = [
    pytest.mark.two_ranks,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]
UNITS, HELD = gw.hidden_units("**.mlp", slice(3)), gw.heads("**.self_attn", [0])


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))


def losses_of(model, ids):
    logits = model(ids).logits[:, :-1].transpose(1, 2)
    return nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none").mean(1)


def expected_after(steps, ids, flags):
    """Plain SGD, in which `UNITS` learn from the flagged rows and `HELD` is still."""
    plain = llama()
    masks = {"units": gw.masks(plain, UNITS), "held": gw.masks(plain, HELD)}
    for _ in range(steps):
        grads = per_region(plain, lambda m: losses_of(m, ids), masks, {"units": flags, "held": 0})
        for name, parameter in plain.named_parameters():
            parameter.data -= 0.5 * grads[name] / len(ids)
    return dict(plain.named_parameters())


def first_step(folder):
    import pandas

    return pandas.read_parquet(folder).query("step == 1").sort_values("id")


def assert_norms_of_rows(table, ids, loss):
    """Compare scores with plain autograd on each row's loss."""
    plain = llama()
    grads = [torch.autograd.grad(loss(plain, row[None]), plain.parameters()) for row in ids]
    expected = [nn.utils.get_total_norm(own).item() for own in grads]
    assert list(table.norm) == pytest.approx(expected, rel=1e-4)


def whole(model):
    return {name: getattr(p, "full_tensor", p.detach)() for name, p in model.named_parameters()}


@contextlib.contextmanager
def trainers():
    """Yield a folder that the ranks share, and undo what `Trainer` sets for the process."""
    zero.load_deepspeed()
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    with zero.shared_folder() as folder, mock.patch.dict(os.environ):
        try:
            yield folder
        finally:
            unset_hf_deepspeed_config()


def trainer_for(engine, rows, folder, accumulation=1, **options):
    """`engine` is a stage of ZeRO, or "fsdp"."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(True)
    model = llama()
    if engine != "fsdp":
        options["deepspeed"] = zero.config(engine) | {"gradient_accumulation_steps": accumulation}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    if engine == "fsdp":  # accelerate offers it only on accelerators, though it runs on a CPU
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        state = trainer.accelerator.state
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
        trainer.is_fsdp_enabled = True
    return trainer


def lightning_module(reduce):
    zero.load_deepspeed()
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = llama()

        def training_step(self, batch):
            return reduce(losses_of(self.net, batch[0]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    return Module()


def fit(module, stage, columns, **options):
    """Train under Lightning and DeepSpeed."""
    import lightning
    from lightning.pytorch import strategies
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class OnTheCpu(strategies.DeepSpeedStrategy):
        """Without Lightning's demand for CUDA, and in the process group that is there."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()

    config = zero.config(stage)
    del config["gradient_accumulation_steps"]  # Lightning sets it
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnTheCpu(config=config, cluster_environment=TorchElasticEnvironment()),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **options,
    ).fit(module, torch.utils.data.DataLoader(list(zip(*columns, strict=True)), 2))


@pytest.mark.parametrize("engine", [2, 3, "fsdp"])
def test_route_trainer_and_checkpoint_hold(engine):
    ids, flags = torch.randint(16, (4, 5)), torch.tensor([True, False, False, True])
    rows = [{"input_ids": i, "labels": i, "flag": int(f)} for i, f in zip(ids, flags, strict=True)]

    def train(folder, steps, region, resumes):
        from gradwire.integrations.transformers import checkpoint_hold, route_trainer

        trainer = trainer_for(engine, rows, folder, max_steps=steps, save_steps=1, logging_steps=1)
        model = trainer.model
        with (
            gw.route(model, {"units": UNITS}) as router,
            gw.freeze(model, region) as hold,
            route_trainer(trainer, router, {"units": "flag"}),
            checkpoint_hold(trainer, hold),
        ):
            trainer.train(resumes)
        return whole(model) if engine == "fsdp" else zero.masters(model)

    with trainers() as folder:
        train(folder, 1, HELD, None)
        found = train(folder, 2, [], True)
    torch.testing.assert_close(found, expected_after(2, ids, flags))


@pytest.mark.parametrize("stage", [2, 3])
def test_lightnings_callbacks(stage):
    ids, flags = torch.randint(16, (4, 5)), torch.tensor([True, False, False, True])
    module = lightning_module(torch.mean)
    from gradwire.integrations.lightning import HoldCallback, RouteCallback, WatchCallback

    callbacks = [
        RouteCallback(lambda m: gw.route(m, {"units": UNITS}), {"units": lambda batch: batch[1]}),
        HoldCallback(gw.freeze(module, HELD)),
        WatchCallback(),
    ]
    fit(module, stage, (ids, flags), max_epochs=2, callbacks=callbacks)
    torch.testing.assert_close(zero.masters(module.net), expected_after(2, ids, flags))


@pytest.mark.parametrize("engine", [2, 3, "fsdp"])
def test_probe_trainer(engine):
    ids = torch.randint(16, (8, 5))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    with trainers() as folder:
        from gradwire.integrations.transformers import probe_trainer

        trainer = trainer_for(engine, rows, folder, 2, max_steps=1, save_strategy="no")
        probe = gw.per_example(model := trainer.model)
        with probe_trainer(trainer, probe, f"{folder}/scores"):
            trainer.train()
        if engine == 2:
            with (
                probe_trainer(trainer, probe, dot=lambda: model(ids).logits.sum().backward()),
                pytest.raises(gw.GradwireError, match="DeepSpeed would train on"),
            ):
                trainer.train()
        table = first_step(f"{folder}/scores")
    assert_norms_of_rows(table, ids, lambda m, row: 4 * losses_of(m, row))


def test_lightnings_probe_with_accumulation():
    ids, module = torch.randint(16, (8, 5)), lightning_module(torch.sum)
    from gradwire.integrations.lightning import ProbeCallback

    with zero.shared_folder() as folder:
        probe = ProbeCallback(gw.per_example, f"{folder}/scores", ids=lambda batch: batch[1])
        fit(module, 2, (ids, range(8)), max_epochs=1, accumulate_grad_batches=2, callbacks=[probe])
        assert_norms_of_rows(first_step(f"{folder}/scores"), ids, losses_of)
