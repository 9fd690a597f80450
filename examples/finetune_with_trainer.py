"""Fine-tune DistilGPT2 on English and Python with Hugging Face's Trainer, then remove the Python.

Python teaches only a few units of each MLP, which are then ablated. The method is selective
gradient masking (Shilov et al. 2025, arXiv 2512.05648), a form of gradient routing (Cloud et al.
2024, arXiv 2410.04332). The model, about 350 MB, is downloaded from the Hugging Face Hub.
"""

import argparse
import re
import tempfile
from pathlib import Path

import texts
import torch
from matplotlib.figure import Figure
from rich import print
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradwire as gw
from gradwire.integrations.transformers import route_trainer

MODEL = "distilbert/distilgpt2"
REGION = gw.hidden_units("**.mlp", slice(0, 256))
LENGTH, BATCH = 32, 8


def datasets(train_rows, test_rows):
    """Return training rows with a column for their language, and held-out rows by language."""
    tokenizer, train, test = AutoTokenizer.from_pretrained(MODEL), [], {}
    python = re.sub(r"\n +", "\n", texts.python())  # GPT-2 would spend a token on each space

    def sample(rows, count, language):
        chosen = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]
        return [{"input_ids": ids, "labels": ids, "language": language} for ids in chosen]

    for language, text in {"English": texts.english(), "Python": python}.items():
        seen, unseen = texts.train_and_test(tokenizer(text, verbose=False).input_ids, LENGTH)
        train += sample(seen, train_rows // 2, language)
        test[language] = sample(unseen, test_rows, language)
    return train, test


def experiment(routed, steps, test_rows, folder):
    """Return the held-out loss of each language at each stage."""
    train, test = datasets(steps * BATCH, test_rows)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.transformer.wte.requires_grad_(False)  # half of the parameters: quicker on a CPU
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=2.5e-4,
        warmup_steps=steps // 10,
        logging_steps=10,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=test)
    if routed:
        route_trainer(
            trainer,
            gw.isolate(model, REGION),
            forget=lambda row: row["language"] == "Python",
            retain=lambda row: row["language"] == "English",
        )

    def evaluate():
        metrics = trainer.evaluate()
        return {language: metrics[f"eval_{language}_loss"] for language in test}

    losses = {"pretrained": evaluate()}
    trainer.train()
    losses["fine-tuned"] = evaluate()
    with gw.ablate(model, REGION):
        losses["ablated"] = evaluate()
    return losses


def show(results, out):
    table = Table("run", "stage", "English", "Python", title="Held-out nats a token")
    figure = Figure(figsize=(8, 3), layout="constrained")
    panels = dict(zip(("English", "Python"), figure.subplots(1, 2), strict=True))
    for run, stages in results.items():
        for stage, losses in stages.items():
            table.add_row(run, stage, *(f"{loss:.2f}" for loss in losses.values()))
        for language, axes in panels.items():
            axes.plot(list(stages), [each[language] for each in stages.values()], "o-", label=run)
            axes.set(title=language, ylabel="held-out nats a token")
    panels["English"].legend()
    print(table)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=90)
    print(f"Wrote {out}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--test-rows", type=int, default=48, help="of each language")
    parser.add_argument("--control", action="store_true", help="also train without routing")
    parser.add_argument("--out", type=Path, default=Path("outputs/finetune_with_trainer.png"))
    args = parser.parse_args(argv)
    runs = {"routing": True, "no routing": False} if args.control else {"routing": True}
    with tempfile.TemporaryDirectory() as folder:
        results = {
            run: experiment(on, args.steps, args.test_rows, folder) for run, on in runs.items()
        }
    show(results, args.out)
    return results


if __name__ == "__main__":
    main()
