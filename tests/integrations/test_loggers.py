"""A watcher's figures and the text of its findings, in the files of real loggers."""

import lightning
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from gradwire.integrations.lightning import WatchCallback
from gradwire.integrations.transformers import watch_trainer
from tests.integrations import reference as r
from tests.integrations.support import lightning_trainer
from tests.integrations.trainer_setup import trainer_for

pytestmark = pytest.mark.slow


def with_unused_layer():
    model = r.gpt2()
    model.unused = nn.Linear(2, 2)
    return model


def under_trainer(logger, folder):
    options = {"max_steps": 4, "logging_steps": 2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(with_unused_layer(), r.rows(8), folder, report_to=[logger], **options)
    watch_trainer(trainer)
    trainer.train()


def under_lightning(logger, folder):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = with_unused_layer()

        def training_step(self, batch):
            return self.net(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    loggers = lightning.pytorch.loggers
    kind = loggers.TensorBoardLogger if logger == "tensorboard" else loggers.WandbLogger
    options = {"max_steps": 4, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    trainer = lightning_trainer(
        folder, logger=kind(save_dir=folder), callbacks=[WatchCallback()], **options
    )
    trainer.fit(Task(), DataLoader(torch.randint(20, (8, 5))))


@pytest.mark.parametrize(("train", "steps"), [(under_trainer, [2, 4]), (under_lightning, [1, 3])])
def test_tensorboard(train, steps, tmp_path):
    train("tensorboard", tmp_path)
    (file,) = tmp_path.rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    (figure,) = [t for t in events.Tags()["scalars"] if "param_grad_norm" in t and "ln_f" in t]
    assert [event.step for event in events.Scalars(figure)] == steps
    (text,) = [tag for tag in events.Tags()["tensors"] if "finding/no_gradient" in tag]
    assert b"requires_grad_(False)" in events.Tensors(text)[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("train", [under_trainer, under_lightning])
def test_weights_and_biases_offline(train, tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        train("wandb", tmp_path)
        logged = dict(wandb.run.summary)
    finally:
        wandb.finish()
        wandb.teardown()
    assert [v > 0 for k, v in logged.items() if "param_grad_norm" in k and "ln_f" in k] == [True]
    (text,) = [value for key, value in logged.items() if "finding/no_gradient" in key]
    assert "requires_grad_(False)" in text
