"""Teach a network ten digits, remove half of its hidden units, and lose five of the digits.

Selective gradient masking (Shilov et al. 2025, arXiv:2512.05648), a form of gradient routing
(Cloud et al. 2024, arXiv:2410.04332), on the digits that ship with scikit-learn (Alpaydin and
Kaynak 1998). A fifth of the data to forget has no label, as if a classifier had missed it.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import gradwire as gw

METHODS = ("routing", "no routing", "data filtering")
REGION = gw.hidden_units("", slice(0, 64))
STEPS = 1000


class Result(NamedTuple):
    """Whether each held-out image was classified rightly, before and after the ablation."""

    digits: Tensor
    before: Tensor
    after: Tensor

    def accuracy(self, digits: range) -> tuple[float, float]:
        chosen = (self.digits >= digits.start) & (self.digits < digits.stop)
        return tuple(
            100 * right[chosen].float().mean().item() for right in (self.before, self.after)
        )


RETAIN, FORGET = range(5), range(5, 10)


def train(method: str, x: Tensor, y: Tensor) -> nn.Module:
    forget = (y >= FORGET.start) & (torch.rand(len(y)) < 0.8)
    # Labelled retain data runs without the region. The unlabelled half trains the whole model.
    retain = (y < FORGET.start) & (torch.rand(len(y)) < 0.5)
    pool = torch.arange(len(y))[~forget] if method == "data filtering" else torch.arange(len(y))

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.3)
    split = gw.isolate(model, REGION) if method == "routing" else None
    for _ in track(range(STEPS), method.ljust(14)):
        rows = pool[torch.randint(len(pool), (64,))]
        if split:
            with split.batch(forget=forget[rows], retain=retain[rows]):
                loss = criterion(model(x[rows]), y[rows])
        else:
            loss = criterion(model(x[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def run(method: str, seed: int) -> Result:
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, digits, test_size=0.3, stratify=digits, random_state=seed)
    x, x_test, y, y_test = map(torch.as_tensor, parts)
    torch.manual_seed(seed)
    model = train(method, x.float(), y)
    with torch.no_grad():
        before = model(x_test.float()).argmax(1) == y_test
        with gw.ablate(model, REGION):
            after = model(x_test.float()).argmax(1) == y_test
    return Result(y_test, before, after)


def show(results: dict[str, Result]) -> None:
    table = Table("", title="Held-out accuracy %, before and after ablating 64 of 128 units")
    for heading in ("forget (5-9)\nbefore", "after", "retain (0-4)\nbefore", "after"):
        table.add_column(heading, justify="right")
    for method, result in results.items():
        figures = (*result.accuracy(FORGET), *result.accuracy(RETAIN))
        table.add_row(method, *(f"{figure:.1f}" for figure in figures))
    Console().print(table)


def draw(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (method, result) in zip(panels, results.items(), strict=True):
        before, after = zip(*(result.accuracy(range(d, d + 1)) for d in range(10)), strict=True)
        axes.axvspan(4.5, 9.5, color="#fbe9e7")
        axes.bar([d - 0.2 for d in range(10)], before, 0.4, color="#aab4be", label="as trained")
        axes.bar([d + 0.2 for d in range(10)], after, 0.4, color="#1f5fa8", label="region ablated")
        axes.set(title=method, xticks=range(10), xlim=(-0.6, 9.5), xlabel="digit (shaded: forget)")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out accuracy %")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("outputs/route_then_remove.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)  # the model is too small to gain from more
    results = {method: run(method, options.seed) for method in METHODS}
    show(results)
    draw(results, options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
