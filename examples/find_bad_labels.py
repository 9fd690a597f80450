"""Flip a tenth of the labels of some digits, and find them again by their gradients.

The digits ship with scikit-learn (Alpaydin and Kaynak 1998). Each score is added up over the whole
training run, as in TracIn (Pruthi et al. 2020, arXiv:2002.08484).
"""

import argparse
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import gradwire as gw

TRUSTED, EPOCHS = 100, 30


def train_and_score(x: Tensor, y: Tensor, trusted: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    """Train a network, and return some scores for each example. High ones are suspect."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer, probe = torch.optim.Adam(model.parameters(), 3e-3), gw.per_example(model)
    names, parameters = zip(*model.named_parameters(), strict=True)
    norms, against, summed = (torch.zeros(len(x)) for _ in range(3))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(64):
            wanted = torch.autograd.grad(cross_entropy(model(trusted[0]), trusted[1]), parameters)
            with probe.batch(dot=dict(zip(names, wanted, strict=True))) as each:
                losses = cross_entropy(model(x[rows]), y[rows], reduction="none")
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            norms[rows] += each.norms
            against[rows] -= each.dots
            summed[rows] += losses.detach()
    last = cross_entropy(model(x), y, reduction="none").detach()
    return {
        "gradient norm": norms,
        "gradient against trusted data": against,
        "loss": summed,
        "loss at the end only": last,
    }


def experiment(seed: int) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
    """Return each score's ranking, the images, their given labels, and which labels are wrong."""
    torch.manual_seed(seed)
    images, digits = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(digits))
    images, digits = images[order].float() / 16, digits[order]
    x, y = images[TRUSTED:], digits[TRUSTED:]
    is_wrong = torch.randperm(len(y)) < len(y) // 10
    y = (y + is_wrong * torch.randint(1, 10, y.shape)) % 10
    scores = train_and_score(x, y, (images[:TRUSTED], digits[:TRUSTED]))
    return {name: score.argsort(descending=True) for name, score in scores.items()}, x, y, is_wrong


def draw(rankings: dict[str, Tensor], x: Tensor, y: Tensor, is_wrong: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axes, count = left.subplots(), int(is_wrong.sum())
    for name, ranking in rankings.items():
        axes.plot(100 * is_wrong[ranking[: 2 * count]].cumsum(0) / count, label=name)
    axes.set(xlabel="examples looked at", ylabel="wrong labels found, %")
    axes.legend(frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    right.suptitle("The largest gradients, with their given labels", fontsize=10)
    for axes, row in zip(right.subplots(3, 6).flat, rankings["gradient norm"], strict=False):
        axes.imshow(x[row].view(8, 8), cmap="gray_r")
        axes.set_title(str(int(y[row])), color="#b3261e" if is_wrong[row] else "black", pad=2)
        axes.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/find_bad_labels.png"))
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # the model is too small to gain from more
    runs, precisions = [experiment(seed) for seed in range(options.seeds)], {}
    for rankings, _, _, is_wrong in runs:
        for name, ranking in rankings.items():
            found = is_wrong[ranking[: int(is_wrong.sum())]]
            precisions.setdefault(name, []).append(100 * found.float().mean().item())
    table = Table("ranked by", "wrong labels among the top tenth, % (range)")
    for name, seen in precisions.items():
        table.add_row(name, f"{statistics.mean(seen):.1f} ({min(seen):.1f}-{max(seen):.1f})")
    Console().print(table)
    draw(*runs[0], options.out)
    print(f"Saved {options.out}")
    return precisions


if __name__ == "__main__":
    main()
