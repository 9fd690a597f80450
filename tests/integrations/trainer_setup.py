"""A Hugging Face `Trainer` that takes one step, and data to stream into it."""

import torch
from transformers import Trainer

from tests.integrations import reference as r
from tests.integrations.support import arguments


def trainer_for(model, data, folder, collate=None, kind=Trainer, **options):
    options = {"max_steps": 1, "per_device_train_batch_size": 4} | options
    collate = collate or r.collator()
    return kind(model, arguments(folder, **options), collate, data, eval_dataset=data)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)
