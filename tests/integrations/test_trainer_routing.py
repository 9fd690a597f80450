"""Routing under a real Hugging Face `Trainer`, against plain autograd."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import Trainer

import gradwire as gw
from gradwire.integrations.transformers import route_trainer
from tests.integrations import reference as r
from tests.integrations.reference import LABELS
from tests.integrations.support import first_gradients
from tests.integrations.trainer_setup import Stream, trainer_for
from tests.routing.reference import compiled_routing
from tests.support import gradients

LAYER = "transformer.h.0.mlp.c_fc"


def isolate(trainer, **options):
    return route_trainer(trainer, gw.isolate(trainer.model, r.UNITS, **options), **LABELS)


def arrow(data):
    return pytest.importorskip("datasets").Dataset.from_list(data)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("container", [list, Stream, arrow])
def test_isolate_with_dropped_columns_and_padding(container, side, tmp_path):
    model, data, collate = r.gpt2(), r.rows(), r.collator(side, pad_to_multiple_of=4)
    expected = r.isolated(model, [r.inputs_of(data, collate)], data)
    trainer = trainer_for(model, container(data), tmp_path, collate)
    isolate(trainer)
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"bf16": True},
        pytest.param({"dataloader_num_workers": 1}, marks=pytest.mark.slow),
        pytest.param(
            {"torch_compile_backend": "aot_eager"}, marks=[compiled_routing, pytest.mark.slow]
        ),
    ],
    ids=["accumulation", "checkpointing", "reentrant", "bf16", "workers", "compile"],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_route_with_functions_numbers_and_silence(options, tmp_path):
    model, data = r.gpt2(), r.rows(8)
    batches = [r.inputs_of(half, r.collator()) for half in (data[:4], data[4:])]
    web = [row["source"] == "web" for row in data]
    expected = r.per_example(model, batches, [row["weight"] for row in data], [0.5] * 8, web)
    trainer = trainer_for(model, data, tmp_path, gradient_accumulation_steps=2, **options)
    route_trainer(
        trainer,
        gw.route(model, {"units": r.UNITS, "rest": gw.REST}),
        {"units": "weight", "rest": 0.5},
        silence={"units": lambda row: row["source"] == "web"},
    )
    r.assert_close(first_gradients(trainer), expected, 0.1 if "bf16" in options else 2e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_weight_for_each_token(side, tmp_path):
    model, data, collate = r.gpt2(), r.rows(), r.collator(side)
    marks = [row["marked"] for row in data]
    padded = [
        m + m[-1:] * (6 - len(m)) if side == "right" else m[:1] * (6 - len(m)) + m for m in marks
    ]
    inputs = r.inputs_of(data, collate)
    expected = r.per_token(model, LAYER, lambda m: m(**inputs).loss, torch.tensor(padded))
    trainer = trainer_for(model, data, tmp_path, collate)
    route_trainer(trainer, gw.route(model, {"layer": LAYER}), {"layer": "marked"})
    r.assert_close(first_gradients(trainer), expected)


def test_under_left_padding_a_row_labelled_token_by_token_does_not_leak(tmp_path):
    model, data, collate = r.gpt2(), r.rows(), r.collator("left")
    expected = r.isolated(model, [r.inputs_of(data, collate)], data)
    for row in data:
        row |= {key: [row[key]] * len(row["input_ids"]) for key in LABELS.values()}
    trainer = trainer_for(model, data, tmp_path, collate)
    isolate(trainer)
    r.assert_close(first_gradients(trainer), expected)


def test_rows_packed_into_one(tmp_path):
    model, data = r.gpt2(), r.rows()
    expected = r.isolated(model, [r.inputs_of(data, r.collator())], data)
    trainer = trainer_for(model, data, tmp_path, transformers.DataCollatorWithFlattening())
    isolate(trainer)
    r.assert_close(first_gradients(trainer), expected)


def test_a_classifier_whose_batches_begin_with_the_label(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    model, layer = (
        transformers.BertForSequenceClassification(config),
        "bert.encoder.layer.0.attention.self.value",
    )
    ids, labels, marked = torch.randint(20, (4, 4)), torch.tensor([0, 1, 1, 0]), torch.rand(4, 4)
    expected = r.per_token(model, layer, lambda m: m(ids, labels=labels).loss, marked)
    data = [
        {"label": y, "input_ids": x, "w": w} for y, x, w in zip(labels, ids, marked, strict=True)
    ]
    trainer = trainer_for(model, data, tmp_path, transformers.default_data_collator)
    route_trainer(trainer, gw.route(model, {"layer": layer}), {"layer": "w"})
    r.assert_close(first_gradients(trainer), expected)


def test_the_tokens_of_a_decoder_under_a_subclass(tmp_path):
    size = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**size, dropout_rate=0.0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    layer = "decoder.block.0.layer.2.DenseReluDense.wi"
    collate = transformers.DataCollatorForSeq2Seq(r.tokenizer(), model)
    plain = [
        {"input_ids": [3, 4] + [5] * n, "labels": row["input_ids"]}
        for n, row in enumerate(r.rows())
    ]
    marks = [row["marked"] for row in r.rows()]
    inputs, padded = collate(plain), torch.tensor([m + [False] * (6 - len(m)) for m in marks])
    expected = r.per_token(model, layer, lambda m: m(**inputs).loss, padded)

    class Mine(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    data = [row | {"marked": marked} for row, marked in zip(plain, marks, strict=True)]
    trainer = trainer_for(model, data, tmp_path, collate, Mine)
    router = gw.route(model, {"layer": layer})
    route_trainer(trainer, router, {"layer": "marked"}, tokens="decoder_input_ids")
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_peft(tmp_path):
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["c_attn", "c_fc"], init_lora_weights=False
    )
    config.fan_in_fan_out = True
    model, data = peft.get_peft_model(r.gpt2(), config), r.rows()
    masks = {name: torch.tensor("c_fc.lora" in name) for name, _ in model.named_parameters()}
    forget, retain = ([bool(row[key]) for row in data] for key in LABELS.values())
    batches, others = [r.inputs_of(data, r.collator())], [not f for f in forget]
    expected = r.per_example(model, batches, [not x for x in retain], others, retain, masks)
    trainer = trainer_for(model, data, tmp_path, gradient_checkpointing=True)
    route_trainer(trainer, gw.isolate(model, "**.c_fc.lora_[AB]"), **LABELS)
    r.assert_close(first_gradients(trainer), expected)

    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(r.gpt2(), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dropping", [True, False])
def test_evaluation_runs_the_whole_model(dropping, tmp_path):
    model, data = r.gpt2(), r.rows()
    if not dropping:
        data = [{key: row[key] for key in ("input_ids", *LABELS.values())} for row in data]
    trainer = trainer_for(
        model, data, tmp_path, eval_strategy="steps", eval_steps=1, remove_unused_columns=dropping
    )
    isolate(trainer)
    trainer.train()
    expected = copy.deepcopy(model)(**r.inputs_of(data, r.collator()))
    (logged,) = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    assert logged == pytest.approx(expected.loss.item())
    torch.testing.assert_close(torch.tensor(trainer.predict(data).predictions), expected.logits)


@pytest.mark.slow
def test_resuming_is_exact_and_the_saved_model_needs_no_gradwire(tmp_path):
    models = []
    for resume in (None, str(tmp_path / "checkpoint-1")):
        options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
        trainer = trainer_for(r.gpt2(), r.rows(12), tmp_path, learning_rate=0.01, **options)
        isolate(trainer)
        trainer.train(resume)
        models.append(trainer.model.state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=0)

    torch.save(models[1], tmp_path / "expected.pt")
    script = """if True:
        import sys
        sys.modules["gradwire"] = None
        import torch, transformers
        model = transformers.GPT2LMHeadModel.from_pretrained("checkpoint-3")
        torch.testing.assert_close(model.state_dict(), torch.load("expected.pt"), rtol=0, atol=0)
        arguments = torch.load("checkpoint-3/training_args.bin", weights_only=False)
        assert arguments.remove_unused_columns
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)


def test_an_idle_region_is_held_across_accumulation(tmp_path):
    model, data = r.gpt2(), [row | {"is_forget": 0, "is_retain": 1} for row in r.rows(8)]
    start = copy.deepcopy(model.state_dict())
    options = {"gradient_accumulation_steps": 2, "weight_decay": 0.5, "learning_rate": 0.1}
    trainer = trainer_for(model, data, tmp_path, **options)
    isolate(trainer, hold_idle=True)
    trainer.train()
    name = f"{LAYER}.weight"
    assert torch.equal(model.get_parameter(name) == start[name], r.unit_masks(model)[name])


@pytest.mark.parametrize(
    "options", [{"logging_steps": 2}, {"logging_strategy": "epoch"}], ids=["steps", "epoch"]
)
def test_the_summary_is_logged_before_clipping(options, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, data = r.gpt2(), r.rows(8)
    expected = r.isolated(model, [r.inputs_of(data[4:], r.collator())], data[4:])
    inside = torch.cat([expected[name][mask] for name, mask in r.unit_masks(model).items()])
    options |= {"max_steps": 4, "learning_rate": 0, "max_grad_norm": 0.01}
    trainer = trainer_for(model, data, tmp_path, report_to=["tensorboard"], **options)
    isolate(trainer)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["step"], log["routing/forget/examples"], log["routing/general/examples"]) == (
        2,
        5,
        5,
    )
    assert log["routing/forget/grad_norm"] == pytest.approx(inside.norm().item(), rel=1e-4)
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/routing/forget/examples")] == [
        (2, 5),
        (4, 10),
    ]


def test_removal_leaves_a_plain_trainer(tmp_path):
    model, data = r.gpt2(), r.rows()
    trainer, reference = trainer_for(model, data, tmp_path), r.gpt2()
    before = set(vars(trainer))
    with gw.isolate(model, r.UNITS) as split, route_trainer(trainer, split, **LABELS):
        trainer.get_train_dataloader()
    assert set(vars(trainer)) == before
    reference(**r.inputs_of(data, r.collator())).loss.backward()
    r.assert_close(first_gradients(trainer), gradients(reference))


@pytest.mark.parametrize("count", [8, 10])
def test_each_epoch_of_a_stream_logs_the_summary(count, tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 7}
    data = Stream(r.rows(count))
    trainer = trainer_for(r.gpt2(), data, tmp_path, logging_strategy="epoch", **options)
    isolate(trainer)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert len(logs) > 2 and all("routing/forget/grad_norm" in log for log in logs)


def test_one_number_is_a_label(tmp_path):
    model, data = r.gpt2(), r.rows()
    expected = r.per_example(model, [r.inputs_of(data, r.collator())], [1] * 4, [0] * 4)
    trainer = trainer_for(model, data, tmp_path)
    route_trainer(trainer, gw.isolate(model, r.UNITS), forget=1, retain=0.0)
    r.assert_close(first_gradients(trainer), expected)


def test_a_length_column_orders_the_batches_as_without_routing(tmp_path):
    def order():
        torch.manual_seed(0)
        return [batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()]

    data = arrow([row | {"length": n} for n, row in enumerate(r.rows(8))])
    options = {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 2}
    trainer = trainer_for(r.gpt2(), data, tmp_path, **options)
    plain = order()
    isolate(trainer)
    assert order() == plain and trainer.args.length_column_name == "length"
