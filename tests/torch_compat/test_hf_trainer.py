import pytest
from transformers import Trainer

from gradwire.torch_compat.hf_trainer import model_columns
from tests.integrations import reference
from tests.integrations.support import arguments


@pytest.mark.slow
def test_model_columns_are_those_that_reach_the_collator(tmp_path):
    row = dict.fromkeys(["input_ids", "position_ids", "label", "target", "text"], 0)
    options = arguments(tmp_path, label_names=["target"])
    trainer = Trainer(reference.gpt2(), options, lambda rows: rows[0], [row])
    (kept,) = trainer.get_train_dataloader()
    assert kept.keys() == row.keys() & model_columns(trainer) == row.keys() - {"text"}
