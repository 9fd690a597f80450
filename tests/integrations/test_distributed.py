"""Both trainers on two gloo processes on loopback, against plain autograd in one process."""

import os
import tempfile

import pytest
import torch
from torch import distributed as dist
from torch import nn

import gradwire as gw
from tests.example_gradients.reference import by_example, flat
from tests.integrations import reference as r
from tests.integrations import support as s
from tests.integrations.reference import LABELS
from tests.routing.reference import score

pytestmark = pytest.mark.two_ranks


def dealt():
    """Four batches of four rows. Rank 1 gets the odd ones, and nothing that teaches the region."""
    data = r.rows(16)
    for row in data[4:8] + data[12:]:
        row |= {"is_forget": False, "is_retain": 1}
    parts = [data[start : start + 4] for start in range(0, 16, 4)]
    return data, parts, [r.inputs_of(part, r.collator("left")) for part in parts]


def with_the_trainer(folder, streaming):
    from transformers import Trainer

    from gradwire.integrations.transformers import route_trainer, watch_trainer
    from tests.integrations.trainer_setup import Stream

    model, (data, _, batches) = r.gpt2(), dealt()
    expected = r.isolated(model, batches, data)
    options = {"max_steps": 1, "logging_steps": 1, "ddp_backend": "gloo"}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    # A stream is collated on rank 0 alone, which sends each rank its slice of the batch.
    source = Stream(data) if streaming else data
    trainer = Trainer(model, s.arguments(folder, **options), r.collator("left"), source, data)
    route_trainer(trainer, gw.isolate(model, r.UNITS, hold_idle=True), **LABELS)
    watch_trainer(trainer)
    r.assert_close(s.first_gradients(trainer), expected)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    inside = torch.cat([expected[name][mask] for name, mask in r.unit_masks(model).items()])
    logged = trainer.state.log_history[0]["routing/forget/grad_norm"]
    torch.testing.assert_close(logged, inside.norm().item(), rtol=1e-4, atol=0)
    assert trainer.evaluate()["eval_loss"] > 0


def with_lightning(folder, sharded):
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    from gradwire.integrations.lightning import RouteCallback, WatchCallback
    from tests.integrations.lightning_setup import Language, isolate, loader

    class Task(Language):
        def configure_model(self):
            for module in (*self.net.transformer.h, self.net) if sharded else ():
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    data, parts, batches = dealt()
    task = Task(r.count_of(batches) / 4)
    expected = r.isolated(task.net, batches, data)
    mine = [row for part in parts[dist.get_rank() :: 2] for row in part]
    s.lightning_trainer(
        folder,
        strategy=ModelParallelStrategy(2, 1) if sharded else "ddp",
        devices=2,
        callbacks=[RouteCallback(isolate, **LABELS), WatchCallback()],
        max_epochs=1,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
    ).fit(task, loader(mine, "left"), loader(mine, "left"))
    r.assert_close(task.steps[0], expected)


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        pytest.param(with_the_trainer, False, id="Trainer"),
        pytest.param(with_the_trainer, True, id="Trainer, streaming"),
        pytest.param(with_lightning, False, id="Lightning, DDP"),
        pytest.param(with_lightning, True, id="Lightning, FSDP2"),
    ],
)
def test_isolate_equals_plain_autograd(case, variant):
    in_a_shared_folder(case, variant)


def in_a_shared_folder(case, variant):
    # The trainers read what `torchrun` would set. They find the process group ready.
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])  # both ranks use rank 0's
        case(folders[0], variant)
        dist.barrier()


def probed_by_the_trainer(folder, variant):
    import pandas
    import trl
    from datasets import Dataset
    from transformers import Trainer

    from gradwire.integrations.transformers import probe_trainer
    from tests.integrations import scores
    from tests.integrations.trainer_setup import Stream

    rows, path = scores.named(data := r.rows(16)), f"{folder}/scores"
    options = {"max_steps": 2, "ddp_backend": "gloo", "learning_rate": 0.02}
    options |= {"per_device_train_batch_size": 1 if variant == "packed" else 2}  # two rows
    options |= {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}

    def train(checkpoint=None):
        if variant == "packed":
            more = {"packing": True, "max_length": 9, "use_cpu": True, "bf16": False}
            config, words = (
                trl.SFTConfig(folder, disable_tqdm=True, **more, **options),
                r.tokenizer(),
            )
            words.eos_token = "w0"
            source = {"train_dataset": Dataset.from_list(data), "processing_class": words}
            trainer = trl.SFTTrainer(r.gpt2(), config, **source)
        else:
            collate = r.collator(pad_to_multiple_of=8)  # a stream's batches are joined
            source = Stream(data) if variant == "stream" else data
            trainer = Trainer(r.gpt2(), s.arguments(folder, **options), collate, source)
        weights, dot = scores.Weights(trainer.model).follow(trainer), scores.direction(r.gpt2())

        def after_a_backward():  # which DDP must not take for a step's
            scores.summed_loss(trainer.model, data[0]).backward()
            return dot

        probe = gw.per_example(trainer.model)
        with probe_trainer(trainer, probe, path, ids="name", dot=after_a_backward):
            trainer.train(checkpoint)
        return weights, dot

    weights, dot = train()
    first = weights.check(path, rows, dot)
    assert sorted(first.id) == sorted(rows)
    with pytest.raises(gw.GradwireError, match="already has"):  # on both ranks
        train()
    train(f"{folder}/checkpoint-1")
    pandas.testing.assert_frame_equal(pandas.read_parquet(path), first, rtol=1e-4)


def probed_with_a_weight_that_equals_the_ranks(folder, variant):
    """The usual `compute_loss` multiplies by 2 as well, but that is no part of a row's loss."""
    from transformers import Trainer

    from gradwire.integrations.transformers import probe_trainer
    from tests.integrations import scores

    class TwoTerms(Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            first, second = (r.summed_loss(logits, inputs["labels"]) for _ in range(2))
            return 2 * first + second

    data, path = r.rows(4), f"{folder}/scores"
    arguments = s.arguments(folder, ddp_backend="gloo", per_device_train_batch_size=2)
    trainer = TwoTerms(r.gpt2(), arguments, r.collator(), data)
    weights = scores.Weights(trainer.model, lambda m, row: 3 * scores.summed_loss(m, row))
    weights.follow(trainer)
    with probe_trainer(trainer, gw.per_example(trainer.model), path):
        trainer.train()
    assert set(weights.check(path, data).id) == {0, 1, 2, 3}


def probed_by_lightning(folder, variant):
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    from gradwire.integrations.lightning import ProbeCallback
    from tests.integrations import scores

    class Task(type(scores.summed_task())):
        def configure_model(self):
            for module in (*self.net.transformer.h, self.net) if variant == "FSDP2" else ():
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    task, rows = Task(), scores.named(data := r.rows(16))
    path, dot = f"{folder}/scores", scores.direction(task.net)
    s.lightning_trainer(
        folder,
        strategy=ModelParallelStrategy(2, 1) if variant == "FSDP2" else "ddp",
        devices=2,
        callbacks=[ProbeCallback(lambda task: gw.per_example(task.net), path, ids="name", dot=dot)],
        max_epochs=1,
        accumulate_grad_batches=2,
    ).fit(task, DataLoader(data, 2, collate_fn=scores.with_names))
    assert sorted(task.weights.check(path, rows, dot).id) == sorted(rows)


def probed_under_tensor_parallelism(folder, variant):
    """Both ranks have every row, and the table must list it once."""
    import lightning
    import pandas
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.tensor import parallel

    from gradwire.integrations.lightning import ProbeCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

        def configure_model(self):
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

        def training_step(self, batch):
            return score(self.net(batch[0])).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0, foreach=False)

    task, x, path = Task(), torch.randn(6, 4), f"{folder}/scores"
    norms = flat(by_example(task.net, lambda m: score(m(x)))).norm(dim=1)
    s.lightning_trainer(
        folder,
        strategy=ModelParallelStrategy(1, 2),
        devices=2,
        callbacks=[ProbeCallback(gw.per_example, path, ids=lambda batch: batch[1])],
        max_epochs=1,
    ).fit(task, torch.utils.data.DataLoader(list(zip(x, range(6), strict=True)), 2))
    table = pandas.read_parquet(path).sort_values("id")
    assert list(table.id) == list(range(6))
    assert list(table.norm) == pytest.approx(norms.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        (probed_under_tensor_parallelism, None),
        (probed_with_a_weight_that_equals_the_ranks, None),
        *[(probed_by_the_trainer, variant) for variant in ("padded", "stream", "packed")],
        *[(probed_by_lightning, variant) for variant in ("DDP", "FSDP2")],
    ],
)
def test_each_rows_figures_equal_plain_autograd(case, variant):
    in_a_shared_folder(case, variant)
