"""Teach a language model Python in a few heads and MLP units only, then remove them.

Selective gradient masking: Shilov et al. 2025, "Beyond Data Filtering: Knowledge Localization for
Capability Removal in LLMs", arXiv 2512.05648. It is compared here with filtering the data, as more
and more of the Python escapes its label.

The text comes with Python: the standard library's source, and the language reference in English.
"""

import argparse
from pathlib import Path

import texts
import torch
from matplotlib.figure import Figure
from rich import print
from rich.progress import track
from rich.table import Table
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

import gradwire as gw

CONTEXT, BATCH = 32, 32
UNLABELLED = (0.0, 0.2, 0.5)
REGION = [gw.heads("**.attn", [0]), gw.hidden_units("**.mlp", slice(0, 64))]


def corpora():
    """Return English and Python as rows of ASCII codes, each for training and held out."""
    both = (list(text.encode("ascii", "ignore")) for text in (texts.english(), texts.python()))
    return [texts.train_and_test(codes, CONTEXT) for codes in both]


def train(english, python, method, unlabelled, seed, steps):
    torch.manual_seed(seed)
    size = {"vocab_size": 128, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = GPT2Config(**size, activation_function="relu", bos_token_id=None, eos_token_id=None)
    model = GPT2LMHeadModel(config).eval()  # no dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    labelled = torch.rand(len(python)) >= unlabelled
    split = gw.isolate(model, REGION) if method == "masking" else None

    for _ in range(steps):
        i, j = torch.randint(len(english), (BATCH // 2,)), torch.randint(len(python), (BATCH // 2,))
        rows, retain = torch.cat([english[i], python[j]]), torch.arange(BATCH) < len(i)
        forget = torch.cat([torch.zeros_like(i, dtype=torch.bool), labelled[j]])
        if split:
            with split.batch(forget=forget, retain=retain):
                loss = loss_of(model, rows)
        else:
            loss = loss_of(model, rows[~forget] if method == "filtering" else rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def loss_of(model, rows):
    logits = model(rows, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def measure(model, held_out):
    """Return the loss on each text, as trained and then without the region."""
    before = [loss_of(model, rows[:512]).item() for rows in held_out]
    with gw.ablate(model, REGION):
        return before + [loss_of(model, rows[:512]).item() for rows in held_out]


def experiment(seeds, steps):
    """Return, for each (method, unlabelled share), a tensor of `measure` by seed."""
    (english, english_test), (python, python_test) = corpora()
    settings = [(method, share) for method in ("masking", "filtering") for share in UNLABELLED]
    results = {setting: [] for setting in [*settings, ("plain", 1.0)]}
    runs = [(setting, seed) for setting in results for seed in range(seeds)]
    for setting, seed in track(runs, "Training"):
        model = train(english, python, *setting, seed, steps)
        results[setting].append(measure(model, [english_test, python_test]))
    return {setting: torch.tensor(losses) for setting, losses in results.items()}


def show(results):
    def cell(losses):
        return f"{losses.mean():.2f}\n[dim]{losses.min():.2f}-{losses.max():.2f}"

    table = Table("method", "unlabelled", title="Held-out nats a byte: mean, and range over seeds")
    for heading in ("English", "Python", "English, ablated", "Python, ablated"):
        table.add_column(heading)
    for (method, share), losses in results.items():
        table.add_row(method, f"{share:.0%}", *map(cell, losses.T))
    print(table)


def draw(results, out):
    """Compare the models that one would release: the masked one ablated, the filtered one whole."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = ("English, to keep (lower is better)", "Python, to remove (higher is better)")
    shares = [f"{share:.0%}" for share in UNLABELLED]
    for text, axes in enumerate(figure.subplots(1, 2)):
        for method, column in (("masking", text + 2), ("filtering", text)):
            losses = torch.stack([results[method, share][:, column] for share in UNLABELLED])
            axes.plot(shares, losses.mean(1), "o-", label=method)
            axes.fill_between(shares, losses.amin(1), losses.amax(1), alpha=0.2)
        axes.axhline(results["plain", 1.0][:, text].mean(), color="grey", ls=":", label="plain")
        axes.set(title=titles[text], xlabel="Python left unlabelled", ylabel="nats a byte")
    axes.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path("outputs/selective_masking.png"))
    args = parser.parse_args(argv)
    results = experiment(args.seeds, args.steps)
    show(results)
    draw(results, args.out)
    print(f"Wrote {args.out}")
    return results


if __name__ == "__main__":
    main()
