"""Route five digits into one region of a model that FSDP2 shards, then prune it.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py

The method is that of route_then_remove.py: selective gradient masking (Shilov et al. 2025,
arXiv:2512.05648) on scikit-learn's digits (Alpaydin and Kaynak 1998).
"""

import argparse
import os

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.fsdp import fully_shard

import gradwire as gw


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> str:
    right = 100.0 * (model(x).argmax(1) == y)
    return f"forget {right[y >= 5].mean():.1f}%, retain {right[y < 5].mean():.1f}%"


def main(steps: int, device: torch.device) -> None:
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    parts = train_test_split(images, digits, test_size=0.3, stratify=digits, random_state=0)
    x, x_test, y, y_test = (torch.as_tensor(part, device=device) for part in parts)

    torch.manual_seed(0)
    forget = (y >= 5) & (torch.rand(len(y)) < 0.8).to(device)
    retain = (y < 5) & (torch.rand(len(y)) < 0.5).to(device)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)

    split = gw.isolate(model, gw.hidden_units("", slice(0, 64)), hold_idle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    leader = dist.get_rank() == 0
    torch.manual_seed(dist.get_rank())  # each rank draws its own examples
    for _ in track(range(steps), "training", disable=not leader):
        rows = torch.randint(len(y), (32,))
        optimizer.zero_grad()
        with split.batch(forget=forget[rows], retain=retain[rows]):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.3)
        loss.backward()
        optimizer.step()
        schedule.step()

    # Every rank takes part in these, since they gather shards.
    lines = [split.router.summary(), f"as trained: {accuracy(model, x_test, y_test)}"]
    gw.prune(model, split.region)
    lines.append(f"pruned: {accuracy(model, x_test, y_test)}")
    if leader:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with: torchrun --standalone --nproc-per-node 2")
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus else "gloo")
    try:
        main(options.steps, torch.device("cuda" if gpus else "cpu"))
    finally:
        dist.destroy_process_group()
