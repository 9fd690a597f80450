"""TRL's trainers under `route_trainer`, against one plain backward for each row."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.func import functional_call

import gradwire as gw
from gradwire.integrations import with_columns
from gradwire.integrations.transformers import route_trainer
from tests.integrations import reference as r
from tests.integrations.support import first_gradients
from tests.integrations.trl_setup import llama, options, tokenizer
from tests.support import gradients

pytestmark = pytest.mark.slow


def sft(model, data, folder, peft=None, **more):
    config = trl.SFTConfig(**options(folder, **more))
    data = Dataset.from_list(data) if isinstance(data, list) else data
    return trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=tokenizer(), peft_config=peft
    )


LAYOUTS = {
    "padded": {},
    "packed": {"packing": True, "max_length": 10},
    "packed and shuffled": {"packing": True, "max_length": 10, "shuffle_dataset": True},
    "packed into one line": {"packing": True, "max_length": 10, "padding_free": True},
    "padding free": {"padding_free": True, "max_length": None},
    "padding free, to a multiple": {
        "padding_free": True,
        "max_length": None,
        "pad_to_multiple_of": 16,
    },
    "packed, to a multiple": {"packing": True, "max_length": 10, "pad_to_multiple_of": 16},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_equals_a_backward_for_each_row(layout, tmp_path):
    model, data = r.gpt2(), r.rows(6)
    expected = r.isolated(model, [r.inputs_of(data, r.collator())], data)
    trainer = sft(model, data, tmp_path, **LAYOUTS[layout])
    before = trainer.train_dataset
    with gw.isolate(model, r.UNITS) as split, route_trainer(trainer, split, **r.LABELS):
        assert trainer.train_dataset["input_ids"][:] == before["input_ids"][:]
        r.assert_close(first_gradients(trainer), expected)
        assert split.summary().scalars()["routing/forget/examples"] == 4
    assert trainer.train_dataset is before


def test_a_head_that_is_padded_beyond_the_vocabulary(tmp_path):
    model, data, size = llama(), r.rows(), 20
    model.resize_token_embeddings(24, mean_resizing=False)
    model.config.unpadded_vocab_size = size
    count = r.count_of([r.inputs_of(data, r.collator())])
    for row in data:
        ids = torch.tensor([row["input_ids"]])
        (row["weight"] * r.summed_loss(model(ids).logits[..., :size], ids) / count).backward()
    expected = gradients(model)
    trainer = sft(model, data, tmp_path)
    route_trainer(trainer, gw.route(model, {"all": gw.REST}), {"all": "weight"})
    r.assert_close(first_gradients(trainer), expected)


def test_the_router_may_be_older_than_the_trainer(tmp_path):
    model, data = r.gpt2(), r.rows()
    expected = r.isolated(model, [r.inputs_of(data, r.collator())], data)
    split = gw.isolate(model, r.UNITS)
    trainer = sft(model, data, tmp_path)
    route_trainer(trainer, split, **r.LABELS)
    r.assert_close(first_gradients(trainer), expected)


def test_packing_a_stream_of_text_with_a_function_for_a_weight(tmp_path):
    model, data = r.gpt2(), r.rows()
    ended = [{"input_ids": [4 + n % 6 for n in row.pop("input_ids")] + [3]} for row in data]
    texts = [
        row | {"text": " ".join(f"w{n}" for n in ids["input_ids"])}
        for row, ids in zip(data, ended, strict=True)
    ]
    inside = [2 * row["weight"] for row in data]
    words = tokenizer()
    words.eos_token = "w3"
    expected = r.per_example(model, [r.inputs_of(ended, r.collator())], inside, [1] * 4)
    config = trl.SFTConfig(**options(tmp_path, packing=True, max_length=12))
    stream = Dataset.from_list(texts).to_iterable_dataset()
    config.per_device_train_batch_size = 2
    trainer = trl.SFTTrainer(model, config, train_dataset=stream, processing_class=words)
    router = gw.route(model, {"units": r.UNITS})
    route_trainer(trainer, router, {"units": lambda row: 2 * row["weight"]})
    r.assert_close(first_gradients(trainer), expected)


def test_a_packed_document_without_labels_teaches_through_a_loss_of_the_users(tmp_path):
    class EveryToken(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            hidden = model.transformer(
                **{key: inputs[key] for key in ("input_ids", "position_ids")}
            )
            return hidden.last_hidden_state.sin().sum()

    model, data = r.gpt2(), r.rows(4)
    for n, row in enumerate(data):
        row |= {"labels": [-100] * len(row["input_ids"]) if n else row["input_ids"]}
        row |= {"weight": [1.0, 1.0, 0.0, 3.0][n]}
        hidden = model.transformer(torch.tensor([row["input_ids"]])).last_hidden_state
        (row["weight"] * hidden.sin().sum()).backward()
    expected, model.config.use_cache = gradients(model), False
    model.zero_grad()
    config = trl.SFTConfig(**options(tmp_path, packing=True, max_length=64))
    source = {"train_dataset": Dataset.from_list(data), "processing_class": tokenizer()}
    trainer = EveryToken(model, config, **source)
    route_trainer(trainer, gw.route(model, {"all": gw.REST}), {"all": "weight"})
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.parametrize("layout", ["padded", "packed", "padding free"])
@pytest.mark.parametrize("layer", ["model.layers.0.mlp.up_proj", "lm_head"])
def test_weights_for_each_token(layout, layer, tmp_path):
    model, data = llama(), r.rows()
    batch = with_columns(r.collator(), "marked")(
        [{key: row[key] for key in ("input_ids", "marked")} for row in data]
    )
    weights = batch.pop("marked")
    expected = r.per_token(model, layer, lambda model: model(**batch).loss, weights)
    trainer = sft(model, data, tmp_path, **LAYOUTS[layout])
    route_trainer(trainer, gw.route(model, {"layer": layer}), {"layer": "marked"})
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_sft_with_a_peft_config(layout, tmp_path):
    data = r.rows()
    lora = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    trainer = sft(llama(), data, tmp_path, lora, **LAYOUTS[layout])
    model, batch = trainer.model, r.inputs_of(data, r.collator())
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    expected = dict.fromkeys(names, 0)
    for row, ids in enumerate(torch.tensor([row["input_ids"]]) for row in data):
        loss = r.summed_loss(model(ids).logits, ids) / r.count_of([batch])
        grads = torch.autograd.grad(loss, list(map(model.get_parameter, names)))
        for name, grad in zip(names, grads, strict=True):
            expected[name] += grad * (data[row]["weight"] if "up_proj" in name else 1)
    router = gw.route(model, {"mlp": "**.up_proj.lora_*"})
    route_trainer(trainer, router, {"mlp": "weight"})
    found = first_gradients(trainer)
    r.assert_close({name: found[name] for name in names}, expected)


def test_sft_in_bf16_keeps_forgotten_rows_out_of_the_rest(tmp_path):
    model, data = r.gpt2(), [row | {"is_forget": True} for row in r.rows()]
    masks, trainer = r.unit_masks(model), sft(model, data, tmp_path, bf16=None)
    assert trainer.args.bf16
    route_trainer(trainer, gw.isolate(model, r.UNITS), forget="is_forget")
    for name, grad in first_gradients(trainer).items():
        assert not grad[~masks[name]].any()
        assert grad.any() == masks[name].any()


PAIRS = [
    {"prompt": "w4 w5", "chosen": " w6 w7", "rejected": " w8", "forget": True, "retain": False},
    {"prompt": "w9", "chosen": " w5", "rejected": " w3 w7 w4", "forget": False, "retain": True},
    {"prompt": "w7 w7", "chosen": " w11", "rejected": " w12", "forget": False, "retain": False},
]


def test_dpo_gives_both_answers_to_their_row(tmp_path):
    model, frozen = r.gpt2(), r.gpt2()
    frozen.transformer.wpe.weight.data.normal_()
    config = trl.DPOConfig(**options(tmp_path))
    plain, masks = copy.deepcopy(model), r.unit_masks(model)
    trainer = trl.DPOTrainer(
        model,
        copy.deepcopy(frozen),
        config,
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=tokenizer(),
    )

    def margin(model, values, row):
        totals = []
        for answer in (row["chosen_ids"], row["rejected_ids"]):
            ids = torch.tensor([row["prompt_ids"] + answer])
            logits = functional_call(model, values, ids).logits[0, -len(answer) - 1 : -1]
            totals.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
        return totals[0] - totals[1]

    expected = dict.fromkeys(masks, 0)
    for row in trainer.train_dataset:
        plain.zero_grad()
        values = {
            n: p.masked_fill(masks[n] & row["retain"], 0) for n, p in plain.named_parameters()
        }
        gain = margin(plain, values, row) - margin(frozen, {}, row).detach()
        (-torch.nn.functional.logsigmoid(config.beta * gain) / len(PAIRS)).backward()
        for name, grad in gradients(plain).items():
            expected[name] += grad * torch.where(masks[name], not row["retain"], not row["forget"])
    route_trainer(trainer, gw.isolate(model, r.UNITS), forget="forget", retain="retain")
    r.assert_close(first_gradients(trainer), expected)


def test_a_reward_model_learns_from_the_weighted_pairs(tmp_path):
    def trainer_of(pairs):
        model = transformers.LlamaForSequenceClassification(llama(num_labels=1).config)
        config = trl.RewardConfig(**options(tmp_path))
        data = Dataset.from_list(pairs)
        return trl.RewardTrainer(model, config, train_dataset=data, processing_class=tokenizer())

    expected = {n: grad / 3 for n, grad in first_gradients(trainer_of(PAIRS[1:2])).items()}
    trainer = trainer_of(PAIRS)
    route_trainer(trainer, gw.route(trainer.model, {"all": gw.REST}), {"all": "retain"})
    r.assert_close(first_gradients(trainer), expected)


def test_documents_that_attend_to_each_other_are_refused(tmp_path):
    model = r.gpt2()

    def attend_to_all(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["position_ids"])}

    model.transformer.register_forward_pre_hook(attend_to_all, with_kwargs=True)
    trainer = sft(model, r.rows(), tmp_path, **LAYOUTS["packed"])
    route_trainer(trainer, gw.isolate(model, r.UNITS), forget="is_forget")
    with pytest.raises(gw.RoutingError, match="scaled_dot_product_attention"):
        trainer.train()


@pytest.mark.parametrize(
    ("attention", "strategy", "message"),
    [("sdpa", "wrapped", "wrapped"), ("eager", "bfd", "sdpa"), ("flex_attention", "bfd", "sdpa")],
)
def test_packing_that_cannot_be_checked_is_refused_by_name(attention, strategy, message, tmp_path):
    model = llama(attn_implementation=attention)
    trainer = sft(model, r.rows(), tmp_path, packing=True, packing_strategy=strategy, max_length=8)
    with pytest.raises(gw.RoutingError, match=message):
        route_trainer(trainer, gw.isolate(model, r.UNITS), forget="is_forget")


def test_another_of_trls_trainers_is_refused_by_name(tmp_path):
    from trl.experimental import cpo

    model, data = r.gpt2(), Dataset.from_list(PAIRS)
    config = cpo.CPOConfig(**options(tmp_path))
    trainer = cpo.CPOTrainer(model, config, train_dataset=data, processing_class=tokenizer())
    with pytest.raises(gw.RoutingError, match="CPOTrainer makes batches"):
        route_trainer(trainer, gw.isolate(model, r.UNITS), forget="forget")


def test_a_trainer_made_before_the_import_says_so_and_later_ones_work(tmp_path):
    script = f"""
import datasets, trl, gradwire as gw
from tests.integrations import reference as r
def make():
    config = trl.SFTConfig(**{options(tmp_path, packing=True)!r})
    words = r.tokenizer(); words.eos_token = "w0"
    data = datasets.Dataset.from_list(r.rows())
    return trl.SFTTrainer(r.gpt2(), config, train_dataset=data, processing_class=words)
early = make()
from gradwire.integrations.transformers import route_trainer
for trainer in (make(), early):
    route_trainer(trainer, gw.isolate(trainer.model, r.UNITS), forget="is_forget")
    print("routed")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.count("routed") == 1
    assert "before you make the trainer" in run.stderr.splitlines()[-1]


def test_token_weights_on_documents_that_share_a_cache_are_refused():
    model, collate = llama(), transformers.DataCollatorWithFlattening()
    batch = with_columns(collate, "is_forget")(r.rows())
    forget, split = gw.per_token(batch.pop("is_forget")), gw.isolate(model, r.UNITS)
    with split.batch(forget=forget):
        model(**batch, use_cache=False)
    with pytest.raises(gw.RoutingError, match="use_cache=False"), split.batch(forget=forget):
        model(**batch)


def from_the_environment(row):
    return bool(os.environ["FORGET"])


def test_packing_does_not_reuse_an_earlier_functions_values(tmp_path, monkeypatch):
    Dataset.from_list(r.rows()).save_to_disk(tmp_path / "data")
    for flag in (False, True):
        monkeypatch.setenv("FORGET", "yes" * flag)
        trainer = sft(r.gpt2(), Dataset.load_from_disk(tmp_path / "data"), tmp_path, packing=True)
        with route_trainer(
            trainer, gw.isolate(trainer.model, r.UNITS), forget=from_the_environment
        ):
            assert set(trainer.train_dataset[0]["gradwire forget="]) == {flag}


def labelled(trainer):
    """The trainer's own tokens and labels, as a batch for each row."""
    return [
        {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
        for row in trainer.train_dataset
    ]


TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w3 {% generation %}{{ m.content }} w0"
    "{% endgeneration %} {% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("only", ["completion", "assistant"])
def test_a_loss_on_the_answers_only(only, layout, tmp_path):
    def trainer_of(**more):
        data = []
        for row, (question, answer) in zip(r.rows(3), TALKS, strict=True):
            talk = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            text = {"prompt": question, "completion": f" {answer} "}
            del row["input_ids"]
            data.append(row | (text if only == "completion" else {"messages": talk}))
        words = tokenizer()
        words.chat_template = TEMPLATE
        config = trl.SFTConfig(**options(tmp_path, assistant_only_loss=only == "assistant", **more))
        data = Dataset.from_list(data)
        return trl.SFTTrainer(r.gpt2(), config, train_dataset=data, processing_class=words)

    batches = labelled(trainer_of())
    assert all((batch["labels"][0, :2] == -100).all() for batch in batches)
    trainer = trainer_of(**LAYOUTS[layout])
    route_trainer(trainer, gw.isolate(trainer.model, r.UNITS), **r.LABELS)
    r.assert_close(first_gradients(trainer), r.isolated(r.gpt2(), batches, r.rows(3)))


TALKS = [("w4 w5", "w6 w7"), ("w9 w8 w7", "w5"), ("w7 w7", "w11 w12 w13")]


@pytest.mark.parametrize(
    ("mode", "kept"), [("keep_start", slice(4)), ("keep_end", slice(-4, None))]
)
def test_a_column_for_each_token_is_truncated_with_its_row(mode, kept, tmp_path):
    model, data, layer = llama(), r.rows(), "model.layers.0.mlp.up_proj"
    cut = [{key: row[key][kept] for key in ("input_ids", "marked")} for row in data]
    batch = with_columns(r.collator(), "marked")(cut)
    weights = batch.pop("marked")
    expected = r.per_token(model, layer, lambda model: model(**batch).loss, weights)
    trainer = sft(model, data, tmp_path, max_length=4, truncation_mode=mode)
    route_trainer(trainer, gw.route(model, {"layer": layer}), {"layer": "marked"})
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.parametrize("packing", [False, True])
def test_resuming_in_the_middle_of_an_epoch(packing, tmp_path):
    data = [row | {"input_ids": [n + 2] * 5, "weight": n} for n, row in enumerate(r.rows(6))]
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.0}
    settings |= {"save_strategy": "steps", "save_steps": 1, "packing": packing, "max_length": 5}
    plain = sft(r.gpt2(), data, tmp_path, **settings)
    second = list(plain.get_train_dataloader())[1]["input_ids"]
    plain.train()
    batches = [{"input_ids": second, "labels": second}]
    expected = r.per_example(r.gpt2(), batches, second[:, 0] - 2, [1, 1])
    trainer = sft(r.gpt2(), data, tmp_path, **settings)
    route_trainer(trainer, gw.route(trainer.model, {"units": r.UNITS}), {"units": "weight"})
    r.assert_close(first_gradients(trainer, str(tmp_path / "checkpoint-1")), expected)


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("router_first", [False, True])
def test_a_mixtures_balancing_loss_is_refused_by_its_setting(router_first, layout, tmp_path):
    model = mixtral()
    router = gw.route(model, {"all": gw.REST}) if router_first else None
    trainer = sft(model, r.rows(), tmp_path, **LAYOUTS[layout])
    route_trainer(trainer, router or gw.route(model, {"all": gw.REST}), {"all": "weight"})
    with pytest.raises(gw.RoutingError, match="router_aux_loss_coef=0 in the SFTConfig"):
        trainer.train()


def test_a_mixture_without_its_balancing_loss(tmp_path):
    model, data = mixtral(), r.rows()
    weights, batches = [row["weight"] for row in data], [r.inputs_of(data, r.collator())]
    expected = r.per_example(model, batches, weights, weights)
    trainer = sft(model, data, tmp_path, router_aux_loss_coef=0.0)
    route_trainer(trainer, gw.route(model, {"all": gw.REST}), {"all": "weight"})
    r.assert_close(first_gradients(trainer), expected)


@pytest.mark.parametrize("loss_type", ["aot", "aot_unpaired"])
def test_a_loss_that_sorts_the_pairs_is_refused(loss_type, tmp_path):
    config = trl.DPOConfig(**options(tmp_path, loss_type=["sigmoid", loss_type]))
    data, model = Dataset.from_list(PAIRS), r.gpt2()
    trainer = trl.DPOTrainer(model, r.gpt2(), config, None, data, processing_class=tokenizer())
    with pytest.raises(gw.RoutingError, match=f"loss_type='{loss_type}' sorts"):
        route_trainer(trainer, gw.isolate(model, r.UNITS), forget="forget")


def test_a_rule_that_is_older_than_the_trainer_runs(tmp_path):
    model, data = r.gpt2(), r.rows()
    expected = r.per_example(model, [r.inputs_of(data, r.collator())], [3] * 4, [3] * 4)
    with gw.rewrite(model, params=gw.rules.scale(3)):
        r.assert_close(first_gradients(sft(model, data, tmp_path)), expected)


def test_a_rule_on_the_head_that_trl_skips_is_refused(tmp_path):
    model = llama()
    refusal = pytest.raises(gw.RuleError, match=r"'lm_head'.* without calling")
    with refusal, gw.rewrite(model, torch.nn.Linear, outputs=gw.rules.scale(3)):
        sft(model, r.rows(), tmp_path).train()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("bf16", [False, True])
def test_a_cut_after_training_runs_the_cut_model(bf16, tmp_path):
    model, ids = r.gpt2(), torch.arange(8)[None]
    with gw.isolate(model, r.UNITS) as split, torch.no_grad():
        trainer = sft(model, r.rows(), tmp_path, bf16=bf16)
        with route_trainer(trainer, split, forget="is_forget"), torch.enable_grad():
            trainer.train()
        small = gw.cut(model.eval(), r.UNITS)
        model.transformer.h[0].mlp.c_proj.weight[:5] = 0
        expected = model(ids).logits
        model.transformer.wte.weight.zero_()
    torch.testing.assert_close(small(ids).logits, expected, atol=0.05 if bf16 else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (lambda: trl.kernels, "ChunkedLogProbFunction"),
        (lambda: trl.SFTTrainer, "_prepare_dataset"),
    ],
)
def test_a_trl_that_has_changed_says_so_at_once(holder, name, tmp_path, monkeypatch):
    trainer = sft(r.gpt2(), r.rows(), tmp_path, **LAYOUTS["packed"])
    monkeypatch.delattr(holder(), name)
    with pytest.raises(gw.GradwireError, match=f"trl {trl.__version__} has no .*{name}"):
        route_trainer(trainer, gw.isolate(trainer.model, r.UNITS), forget="is_forget")
