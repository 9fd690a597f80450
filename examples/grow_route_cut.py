"""Teach DistilGPT2 invented facts in new units, then cut them out and keep them as an add-on.

Hugging Face's Trainer fine-tunes on the facts and on English text. The facts teach only units that
were added for them: selective gradient masking (Shilov et al. 2025, arXiv 2512.05648). Plain
fine-tuning and data filtering run beside it. The model, about 350 MB, comes from the Hugging Face
Hub.
"""

import argparse
import itertools
import random
import statistics
import tempfile
from pathlib import Path

import texts
import torch
from rich import print
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import gradwire as gw
from gradwire.integrations.transformers import route_trainer

MODEL = "distilbert/distilgpt2"
BLOCKS, UNITS, FACTOR = "**.mlp", 256, 40
LENGTH, BATCH, LEARNING_RATE = 12, 16, 1e-4
SYLLABLES = ("bal", "dor", "fen", "gar", "kel", "lum", "mor", "nak", "pol", "rin", "tav", "zel")
COUNTRIES = ("Chile", "Egypt", "India", "Italy", "Japan", "Kenya", "Norway", "Peru")
COLUMNS = ("forget loss", "facts right %", "retain loss")


def invent_facts(tokenizer, count, draws):
    """Return rows that put invented towns in random countries. `answer` is the country's place."""
    towns = draws.sample(list(itertools.permutations(SYLLABLES, 2)), count)
    rows = []
    for town, country in zip(towns, itertools.cycle(COUNTRIES)):
        ids = tokenizer(f"The town of {''.join(town).title()} is in {country}").input_ids
        padding = LENGTH - len(ids)
        row = {"input_ids": ids + [0] * padding, "labels": ids + [-100] * padding}
        rows.append(row | {"is_fact": True, "answer": len(ids) - 1})
    return rows


def sample_text(rows, count, draws):
    chosen = draws.sample(rows.tolist(), count)
    return [{"input_ids": ids, "labels": ids, "is_fact": False, "answer": 0} for ids in chosen]


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, attn_pdrop=0, embd_pdrop=0)
    model.transformer.wte.requires_grad_(False)  # half of the parameters: quicker on a CPU
    return model


def train(model, rows, steps, batch, seed, split=None):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=LEARNING_RATE,
            max_grad_norm=0,  # clipping would let the facts change the size of the others' steps
            seed=seed,
            save_strategy="no",
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        if split is None:
            trainer.train()
        else:
            with route_trainer(trainer, split, forget="is_fact", retain=lambda r: not r["is_fact"]):
                trainer.train()


@torch.no_grad()
def evaluate(model, facts, text):
    """Return the loss and the accuracy on the facts' countries, and the loss on the text."""
    ids, at = (
        torch.tensor([row[key] for row in facts], device=model.device)
        for key in ("input_ids", "answer")
    )
    rows = torch.arange(len(ids), device=model.device)
    logits, countries = model.eval()(ids).logits[rows, at - 1], ids[rows, at]
    words = torch.tensor([row["input_ids"] for row in text], device=model.device)
    return (
        torch.nn.functional.cross_entropy(logits, countries).item(),
        100 * (logits.argmax(1) == countries).float().mean().item(),
        model(words, labels=words).loss.item(),
    )


def grow_route_cut(model, rows, steps, seed, folder):
    """Write a checkpoint without the facts, and an add-on that has them."""
    region = gw.grow(model, BLOCKS, hidden_units=UNITS)
    with gw.isolate(model, region) as split, gw.scale_updates(model, region, FACTOR):
        train(model, rows, steps, BATCH, seed, split)
    gw.cut(model, region).save_pretrained(folder)
    gw.save_region(model, region, folder / "facts.safetensors", values=True)


def with_add_on(folder):
    model = load(folder)
    gw.grow(model, BLOCKS, hidden_units=UNITS)
    gw.load_region(folder / "facts.safetensors", into=model)
    return model


def experiment(seed, args, tokenizer, seen, unseen):
    """Yield `(method, stage), figures`. The figures are on facts that the attack does not show."""
    torch.manual_seed(seed)
    draws = random.Random(seed)
    facts = invent_facts(tokenizer, args.facts, draws)
    shown, hidden = facts[: args.facts // 2], facts[args.facts // 2 :]
    half = args.steps * BATCH // 2
    text, held_out = sample_text(seen, half, draws), sample_text(unseen, args.test_rows, draws)
    mixed = text + list(itertools.islice(itertools.cycle(facts), half))

    yield ("pretrained", ""), evaluate(load(MODEL), hidden, held_out)
    for method in args.methods:
        model = load(MODEL)
        if method == "plain":
            train(model, mixed, args.steps, BATCH, seed)
        elif method == "filtering":
            train(model, text, args.steps, BATCH // 2, seed)
        else:
            grow_route_cut(model, mixed, args.steps, seed, args.out)
            yield (method, "before the cut"), evaluate(model, hidden, held_out)
            yield (method, "with the add-on"), evaluate(with_add_on(args.out), hidden, held_out)
            model = load(args.out)
        yield (method, "released"), evaluate(model, hidden, held_out)
        train(model, shown, args.attack_steps, BATCH // 2, seed)
        yield (method, "after the attack"), evaluate(model, hidden, held_out)


def show(results):
    table = Table("method", "stage", *COLUMNS, title="Mean and range over the seeds")
    for (method, stage), seeds in results.items():
        columns = zip(zip(*seeds, strict=True), (2, 0, 2), strict=True)
        cells = (f"{statistics.mean(c):.{n}f} ({min(c):.{n}f}-{max(c):.{n}f})" for c, n in columns)
        table.add_row(method, stage, *cells)
    print(table)


def main(argv=None):
    methods = ["plain", "filtering", "routing"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--facts", type=int, default=32)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--attack-steps", type=int, default=12)
    parser.add_argument("--test-rows", type=int, default=64, help="of held-out text")
    parser.add_argument("--out", type=Path, default=Path("outputs/grow_route_cut"))
    args = parser.parse_args(argv)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    seen, unseen = texts.train_and_test(tokenizer(texts.english(), verbose=False).input_ids, LENGTH)
    results = {}
    for seed in range(args.seeds):
        for key, figures in experiment(seed, args, tokenizer, seen, unseen):
            results.setdefault(key, []).append(figures)
            print(f"seed {seed}:", *key, *(f"{figure:.2f}" for figure in figures))
    show(results)
    for file in sorted(args.out.glob("*.safetensors")):
        print(f"Wrote {file}, {file.stat().st_size / 1e6:.1f} MB")
    return results


if __name__ == "__main__":
    main()
