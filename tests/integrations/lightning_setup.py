"""A `LightningModule` around a small GPT-2, with its split and its data."""

import lightning
import torch
from torch.utils.data import DataLoader

import gradwire as gw
from gradwire.integrations import with_columns
from tests.integrations import reference as r
from tests.support import gradients


class Language(lightning.LightningModule):
    """Its loss is a mean over `count` tokens, and it keeps the gradients of each step."""

    def __init__(self, count=1):
        super().__init__()
        self.net, self.count, self.steps = r.gpt2(), count, []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return r.summed_loss(logits, batch["labels"]) / self.count

    def validation_step(self, batch):
        self.validated = self.training_step(batch, 0)

    def on_before_optimizer_step(self, optimizer):
        self.steps.append(gradients(self.net))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def isolate(module):
    return gw.isolate(module.net, r.UNITS)


def loader(data, side="right", columns=("is_forget", "is_retain"), size=4):
    data = [{key: row[key] for key in ("input_ids", *columns)} for row in data]
    return DataLoader(data, size, collate_fn=with_columns(r.collator(side), *columns))
