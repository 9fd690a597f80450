"""`probe_trainer` under `Trainer` and `SFTTrainer`, against one plain backward for each row."""

import pandas
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.nn import functional as F
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback

import gradwire as gw
from gradwire.integrations.transformers import probe_trainer, route_trainer
from tests.integrations import reference as r
from tests.integrations import scores as s
from tests.integrations.support import first_gradients
from tests.integrations.trainer_setup import Stream, trainer_for
from tests.routing.reference import compiled_routing

pytestmark = pytest.mark.slow

TWO_EPOCHS = {"max_steps": -1, "num_train_epochs": 2, "learning_rate": 0.02}
SHUFFLED = TWO_EPOCHS | {"train_sampling_strategy": "random", "per_device_train_batch_size": 2}


def sft(model, data, folder, peft=None, **more):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    config = trl.SFTConfig(str(folder), **quiet | {"bf16": False} | SHUFFLED | more)
    words = r.tokenizer()
    words.eos_token = "w0"
    data = Dataset.from_list(data) if isinstance(data, list) else data
    return trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=words, peft_config=peft
    )


def train_and_check(trainer, rows, folder, loss=s.summed_loss, rtol=1e-4, **options):
    weights, dot = s.Weights(trainer.model, loss).follow(trainer), s.direction(trainer.model)
    probe = gw.per_example(trainer.model)
    with probe, probe_trainer(trainer, probe, folder / "scores", dot=dot, **options):
        trainer.train()
    return weights.check(folder / "scores", rows, dot, rtol)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"per_device_train_batch_size": 1},
        {"gradient_accumulation_steps": 3, "dataloader_num_workers": 1},
        {"collate": DataCollatorWithFlattening(), "gradient_accumulation_steps": 2},
        {"activation_checkpointing": True},
    ],
    ids=lambda more: " ".join(more) or "plain",
)
def test_each_row_has_its_own_figures_in_each_epoch(more, tmp_path):
    data = r.rows(7)
    trainer = trainer_for(r.gpt2(), data, tmp_path, **SHUFFLED | more)
    table = train_and_check(trainer, data, tmp_path)
    assert list(table) == ["step", "id", "norm", "dot"]
    assert sorted(table.id) == sorted([*range(7)] * 2)
    assert list(table.step.unique()) == [*range(1, trainer.state.global_step + 1)]


@pytest.mark.parametrize("kind", ["list", "Dataset", "transform", "stream", "all columns"])
def test_ids_from_a_column(kind, tmp_path):
    data = [{"input_ids": row["input_ids"]} for row in r.rows(6)]
    rows = s.named(data)
    source = {
        "Dataset": Dataset.from_list(data).shuffle(seed=0),
        "transform": Dataset.from_list(data).with_transform(dict),
        "stream": Stream(data),
    }.get(kind, data)
    more = {"max_steps": 3, "remove_unused_columns": kind != "all columns"}
    more |= {"eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_for(r.gpt2(), source, tmp_path, **SHUFFLED | more)
    assert sorted(train_and_check(trainer, rows, tmp_path, ids="name").id) == sorted(rows)


@pytest.mark.parametrize("strategy", ["random", "group_by_length"])
def test_the_training_is_as_without_a_probe(strategy, tmp_path):
    lengths = [5, 1, 4, 2, 6, 3]  # not the true ones, so that the order shows who reads them
    data = [{"input_ids": row["input_ids"], "length": lengths.pop()} for row in r.rows(6)]

    def collate(rows):
        return r.inputs_of(rows, r.collator())

    more = SHUFFLED | {"train_sampling_strategy": strategy, "remove_unused_columns": False}
    plain, probed = (
        trainer_for(r.gpt2(), Dataset.from_list(data), tmp_path, collate, optim="sgd", **more)
        for _ in range(2)
    )
    torch.manual_seed(0)
    plain.train()
    torch.manual_seed(0)
    before = dict(vars(probed))
    train_and_check(probed, data, tmp_path)
    torch.testing.assert_close(probed.model.state_dict(), plain.model.state_dict())
    assert probed.train_dataset is before["train_dataset"]
    assert not {"training_step", "get_train_dataloader"} & vars(probed).keys()


@pytest.mark.parametrize("packed", [False, True])
def test_clip_is_in_terms_of_a_rows_own_loss(packed, tmp_path):
    model, data = r.gpt2(), r.rows(6)
    more = {"max_steps": 1, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = sft(model, data, tmp_path, max_grad_norm=0, packing=packed, max_length=10, **more)
    weights = s.Weights(model)
    weights.keep(1)
    own = torch.stack([weights.gradient(1, row) for row in data])
    clip = own.norm(dim=1).median().item()
    with probe_trainer(trainer, gw.per_example(model), clip=clip):
        found = s.flat(first_gradients(trainer).values())
    tokens = sum(len(row["input_ids"]) - 1 for row in data)
    expected = (clip / own.norm(dim=1)).clamp(max=1) @ own / tokens
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_a_function_gives_each_steps_direction_and_may_run_a_backward(tmp_path):
    data, calls = r.rows(7), []
    held_out = data.pop()
    more = SHUFFLED | {"gradient_accumulation_steps": 2, "optim": "sgd"}
    plain, trainer = (trainer_for(r.gpt2(), data, tmp_path, **more) for _ in range(2))
    model, weights = trainer.model, s.Weights(trainer.model).follow(trainer)

    def validation():
        calls.append(trainer.state.global_step)
        s.summed_loss(model.eval(), held_out).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    torch.manual_seed(0)
    with probe_trainer(trainer, gw.per_example(model), tmp_path / "scores", dot=validation):
        trainer.train()
    assert calls == [0, 1, 2, 3]
    weights.check(tmp_path / "scores", data, lambda n: {"": weights.gradient(n, held_out)}, 1e-3)
    torch.manual_seed(0)
    plain.train()
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict())


def test_several_directions_and_projections(tmp_path):
    model, data = r.gpt2(), r.rows(4)
    trainer = trainer_for(model, data, tmp_path, **SHUFFLED)
    weights, dots = s.Weights(model).follow(trainer), [s.direction(model, n) for n in range(3)]
    options = {"dot": dots, "project": 4096, "seed": 7, "norms": False}
    with probe_trainer(trainer, gw.per_example(model), tmp_path / "scores", **options):
        trainer.train()
    table = pandas.read_parquet(tmp_path / "scores")
    assert list(table) == ["step", "id", "dot", "projection"]
    own = torch.stack([weights.gradient(n, data[i]) for n, i in table[["step", "id"]].values])
    expected = own @ torch.stack([s.flat(dot.values()) for dot in dots]).T
    found = {key: torch.stack([*map(torch.tensor, table[key])]) for key in ("dot", "projection")}
    torch.testing.assert_close(found["dot"], expected, rtol=1e-3, atol=1e-3)
    lengths = own.norm(dim=1)
    error = found["projection"] @ found["projection"].T - own @ own.T
    assert (error / lengths.outer(lengths)).abs().max() < 0.15


def test_a_callback_reads_any_figure_without_a_folder(tmp_path):
    model, data, seen = r.gpt2(), r.rows(4), []
    trainer = trainer_for(model, data, tmp_path, **SHUFFLED)
    weights = s.Weights(model).follow(trainer)

    class Read(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.append((state.global_step, handle.ids, handle.each.gram))

    trainer.add_callback(Read())
    with probe_trainer(trainer, gw.per_example(model), gram=True) as handle:
        trainer.train()
    assert len(seen) == 4
    for step, ids, gram in seen:
        own = torch.stack([weights.gradient(step, data[n]) for n in ids])
        torch.testing.assert_close(gram, own @ own.T, rtol=1e-3, atol=1e-3)


def classifier(labels):
    size = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    size |= {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**size, num_labels=labels, initializer_range=0.3)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize("labels", [1, 3], ids=["regression", "classes"])
def test_a_model_that_takes_a_mean_of_its_own(labels, tmp_path):
    data = [row | {"label": n % 3 if labels > 1 else n / 2} for n, row in enumerate(r.rows(7))]
    collate = transformers.DataCollatorWithPadding(r.tokenizer())
    more = SHUFFLED | {"gradient_accumulation_steps": 3}

    def loss(model, row):
        return model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss

    train_and_check(
        trainer_for(classifier(labels), data, tmp_path, collate, **more), data, tmp_path, loss
    )


def test_label_smoothing(tmp_path):
    def loss(model, row):
        ids = torch.tensor(row["input_ids"])
        logits = model(ids[None]).logits[0, :-1]
        return F.cross_entropy(logits, ids[1:], reduction="sum", label_smoothing=0.2)

    data, more = r.rows(7), {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(r.gpt2(), data, tmp_path, **SHUFFLED | more)
    train_and_check(trainer, data, tmp_path, loss)


def with_loss(function):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            inputs = {key: value.flip(0) for key, value in inputs.items()}
            logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return function(logits[:, :-1].mT, inputs["labels"][:, 1:])

    return Custom


def by_token(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


LOSSES = {
    "mean": F.cross_entropy,
    "mean with padding": lambda *both: by_token(*both).mean(),
    "mean of sums": lambda *both: by_token(*both).sum(1).mean(),
    "mean of means": lambda *both: by_token(*both).mean(0).mean(),
    "divided first": lambda z, y: (by_token(z, y) / (y != -100).sum()).sum(),
    "multiplied": lambda z, y: (1 / len(y)) * by_token(z, y).sum(),
    "two halves": lambda *both: 0.25 * F.cross_entropy(*both) + 0.75 * F.cross_entropy(*both),
    "a loop": lambda *both: torch.stack([row.sum() for row in by_token(*both)]).mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_compute_loss_that_reorders_the_rows(loss, tmp_path):
    data, more = r.rows(7), SHUFFLED | {"gradient_accumulation_steps": 3, "num_train_epochs": 1}
    trainer = trainer_for(r.gpt2(), data, tmp_path, kind=with_loss(LOSSES[loss]), **more)
    train_and_check(trainer, data, tmp_path)


@pytest.mark.parametrize(
    "weighted",
    [
        lambda rows: (rows.sum(1) * torch.full((len(rows),), 0.1)).mean(),
        lambda rows: torch.stack([row.sum() * 0.1 for row in rows]).mean(),
    ],
)
def test_a_batch_of_one_row_keeps_that_rows_weight(weighted, tmp_path):
    data, kind = r.rows(3), with_loss(lambda *both: weighted(by_token(*both)))
    trainer = trainer_for(r.gpt2(), data, tmp_path, kind=kind, per_device_train_batch_size=2)
    train_and_check(trainer, data, tmp_path, lambda *args: 0.1 * s.summed_loss(*args))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda *both: F.cross_entropy(*both) + by_token(*both).sum(), "different counts"),
        (lambda *both: F.cross_entropy(*both).sqrt(), "SqrtBackward"),
    ],
)
def test_a_loss_that_is_no_multiple_of_the_rows_own_is_refused(loss, message, tmp_path):
    trainer = trainer_for(r.gpt2(), r.rows(7), tmp_path, kind=with_loss(loss), **SHUFFLED)
    probe_trainer(trainer, gw.per_example(trainer.model))
    with pytest.raises(gw.GradwireError, match=message):
        trainer.train()


PACKED = {"packing": True, "max_length": 10}
LAYOUTS = {
    "padded": {"gradient_accumulation_steps": 2},
    "shuffled": {"shuffle_dataset": True},
    "packed": PACKED | {"gradient_accumulation_steps": 2},
    "packed, shuffled, to a multiple": PACKED | {"shuffle_dataset": True, "pad_to_multiple_of": 16},
    "packed, alone": PACKED | {"max_length": 6, "per_device_train_batch_size": 1},
    "padding free": {"padding_free": True, "max_length": None},
}


@pytest.mark.parametrize(
    ("layout", "ids"),
    [*[(name, None) for name in LAYOUTS], ("shuffled", "name"), ("packed", "name")],
)
def test_sft(layout, ids, tmp_path):
    data = [row | {"labels": [-100, -100, *row["input_ids"][2:]]} for row in r.rows(7)]
    data[1]["labels"] = [-100] * 6  # if `SFTTrainer` drops it, the others keep their places
    by_name = s.named(data)
    trainer = sft(r.gpt2(), data, tmp_path, **LAYOUTS[layout])
    table = train_and_check(trainer, by_name if ids else data, tmp_path, ids=ids)
    kept = [n for n in range(7) if n != 1 or "packed" in layout or "free" in layout]
    expected = [data[n]["name"] if ids else n for n in kept]
    assert sorted(table.id) == sorted(expected * 2)


@pytest.mark.parametrize("more", [{}, PACKED], ids=["padded", "packed"])
def test_sft_with_lora_in_its_default_precision(more, tmp_path):
    data = r.rows(6)
    lora = LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True, task_type="CAUSAL_LM")
    trainer = sft(r.gpt2(), data, tmp_path, lora, bf16=True, **more)
    assert len(train_and_check(trainer, data, tmp_path, rtol=0.1)) == 12


@compiled_routing
def test_sft_with_a_compiled_block(tmp_path):
    data = r.rows(4)
    trainer = sft(r.gpt2(), data, tmp_path, max_steps=2, pad_to_multiple_of=16)
    trainer.model.transformer.h[0].compile(backend="aot_eager")
    assert len(train_and_check(trainer, data, tmp_path)) == 4


def test_a_packed_stream_keeps_large_ids(tmp_path):
    rows = {2**62 + n: row | {"key": 2**62 + n} for n, row in enumerate(r.rows(6))}
    stream = Dataset.from_list(list(rows.values())).to_iterable_dataset()
    trainer = sft(r.gpt2(), stream, tmp_path, max_steps=2, **PACKED)
    assert set(train_and_check(trainer, rows, tmp_path, ids="key").id) == rows.keys()


def test_a_row_that_the_user_has_packed_is_one_example(tmp_path):
    def loss(model, row):
        inputs = {key: torch.tensor([row[key]]) for key in ("input_ids", "position_ids")}
        return r.summed_loss(model(**inputs, use_cache=False).logits, inputs["input_ids"])

    data = [
        {"input_ids": ids, "labels": ids, "position_ids": [0, 1, 2, 0, 1]}
        for ids in torch.randint(20, (4, 5)).tolist()
    ]
    trainer = trainer_for(r.gpt2(), data, tmp_path, transformers.default_data_collator, **SHUFFLED)
    assert len(train_and_check(trainer, data, tmp_path, loss)) == 8


def test_a_plain_batch_under_sft_needs_no_registration(tmp_path):
    model, data, norms = r.gpt2(), r.rows(4), []
    in_order = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4}
    trainer = sft(model, data, tmp_path, **in_order)
    weights, probe = s.Weights(model).follow(trainer), gw.per_example(model)
    inner = trainer.training_step

    def training_step(*args):
        with probe.batch() as each:
            loss = inner(*args)
        norms.append(each.norms)
        return loss

    trainer.training_step = training_step
    trainer.train()
    tokens = sum(len(row["input_ids"]) - 1 for row in data)
    expected = [[weights.gradient(n, row).norm() / tokens for row in data] for n in (1, 2)]
    torch.testing.assert_close(torch.stack(norms), torch.tensor(expected), rtol=1e-4, atol=0)


def test_resuming_from_an_earlier_checkpoint(tmp_path):
    data, folder = r.rows(8), tmp_path / "scores"
    more = PACKED | {"save_strategy": "steps", "save_steps": 1}
    first = train_and_check(sft(r.gpt2(), data, tmp_path, **more), data, tmp_path)
    trainer = sft(r.gpt2(), data, tmp_path, **more)
    probe, dot = gw.per_example(trainer.model), s.direction(trainer.model)
    with probe_trainer(trainer, probe, folder, dot=dot):
        with pytest.raises(gw.GradwireError, match="already has"):
            trainer.train()
        trainer.train(str(tmp_path / "checkpoint-1"))
    pandas.testing.assert_frame_equal(pandas.read_parquet(folder), first, rtol=1e-4)
    (aside,) = (folder / "_superseded").iterdir()
    pandas.testing.assert_frame_equal(pandas.read_parquet(aside), first, check_exact=True)


def test_refusals(tmp_path):
    model, data = r.gpt2(), r.rows()
    trainer, probe = trainer_for(model, data, tmp_path), gw.per_example(model)
    pairs = Dataset.from_list([{"prompt": "w3", "chosen": "w4", "rejected": "w5"}])
    words = r.tokenizer()
    words.eos_token = "w0"
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    dpo = trl.DPOTrainer(model, r.gpt2(), config, train_dataset=pairs, processing_class=words)
    wrapped = sft(model, data, tmp_path, **PACKED, packing_strategy="wrapped")
    for message, arguments, options in [
        ("another model", (trainer, gw.per_example(r.gpt2())), {}),
        ("gw.per_example returned", (trainer, model), {}),
        ("groups=", (trainer, probe), {"groups": [0, 0, 1, 1]}),
        ("clip", (trainer, probe), {"clip": -1}),
        ("folder", (trainer, probe, "s3://bucket/scores"), {}),
        ("ids=", (trainer_for(model, Stream(data), tmp_path), probe), {}),
        ("DPOTrainer", (dpo, probe), {}),
        ("wrapped", (wrapped, probe), {}),
    ]:
        with pytest.raises(gw.GradwireError, match=message):
            probe_trainer(*arguments, **options)
    for ids, message in [("sauce", "Nearest: 'source'"), ("weight", "integer or a string")]:
        with probe_trainer(trainer, probe, ids=ids), pytest.raises(gw.GradwireError, match=message):
            trainer.train()
    with probe_trainer(trainer, probe), pytest.raises(gw.GradwireError, match="already has"):
        probe_trainer(trainer, probe)
    joined = DataCollatorWithFlattening(return_position_ids=False)
    trainer = trainer_for(model, data, tmp_path, joined)
    with probe_trainer(trainer, probe), pytest.raises(gw.GradwireError, match="attend"):
        trainer.train()


def test_beside_a_router_of_other_parameters(tmp_path):
    model, data = r.gpt2(), r.rows(4)
    trainer = trainer_for(model, data, tmp_path, **SHUFFLED)
    weights = s.Weights(model).follow(trainer)
    router = gw.route(model, {"mlp": "**.mlp"})
    with (
        route_trainer(trainer, router, {"mlp": "weight"}),
        probe_trainer(trainer, gw.per_example(model, "**.ln_f"), tmp_path / "scores"),
    ):
        trainer.train()
    for line in pandas.read_parquet(tmp_path / "scores").itertuples():
        expected = weights.gradient(line.step, data[line.id])[-16:].norm().item()
        assert line.norm == pytest.approx(expected, rel=1e-4)


def test_the_pieces_of_a_split_row_are_listed_apart(tmp_path):
    model, data = r.gpt2(), r.rows(2)
    more = PACKED | {"packing_strategy": "bfd_split", "max_length": 4, "max_steps": 1}
    trainer = sft(model, data, tmp_path, **more, per_device_train_batch_size=3)
    weights = s.Weights(model).follow(trainer)
    with probe_trainer(trainer, gw.per_example(model), tmp_path / "scores"):
        trainer.train()
    pieces = [data[1]["input_ids"][:4], data[1]["input_ids"][4:]]
    expected = sorted(weights.gradient(1, {"input_ids": ids}).norm().item() for ids in pieces)
    found = pandas.read_parquet(tmp_path / "scores").query("id == 1").norm
    assert sorted(found) == pytest.approx(expected, rel=1e-4)


def test_a_mixtures_balancing_loss_is_refused_by_name(tmp_path):
    size = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**size, num_attention_heads=2, num_key_value_heads=2)
    trainer = sft(transformers.MixtralForCausalLM(config), r.rows(), tmp_path)
    probe_trainer(trainer, gw.per_example(trainer.model))
    with pytest.raises(gw.RoutingError, match="router_aux_loss_coef=0"):
        trainer.train()
