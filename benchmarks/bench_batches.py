"""Routing of batches whose rows have stated owners: packed documents, and graphs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import DEVICE, compare
from benchmarks.workloads import llama, tokens


def run(
    title: str,
    model: nn.Module,
    region: Any,
    x: Tensor,
    owners: Tensor,
    loss: Callable[..., Tensor],
) -> None:
    """Route every other example into `region`, and the others into the rest."""
    first = torch.arange(int(owners.max()) + 1) % 2 == 0
    routed = copy.deepcopy(model)
    router = gw.route(routed, {"first": region, "second": gw.REST})

    def plain() -> None:
        model.zero_grad()
        loss(model, x).backward()

    def step() -> None:
        routed.zero_grad()
        with router.batch({"first": first, "second": ~first}):
            total = loss(routed, gw.mark_examples(x.clone(), 0, owners=owners))
        total.backward()

    compare(title, plain, {"gw.route, hard weights": step}, rounds=9)


def documents() -> None:
    lengths = torch.tensor([40, 88, 17, 111, 64, 192, 100, 28, 200, 56, 128], device=DEVICE)
    owners = torch.repeat_interleave(lengths).view(2, 512)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths.tolist()]).view(2, 512)

    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        return model(ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100)).loss

    region = gw.hidden_units("**.mlp", slice(0, 128))
    run(
        "Batches: Llama, 11 documents in 2 x 512 tokens",
        llama(),
        region,
        tokens(2, 512),
        owners,
        loss,
    )


def graphs(kind: str, count: int) -> None:
    from torch_geometric import nn as geometric

    torch.manual_seed(0)
    sizes = torch.randint(20, 60, (count,), device=DEVICE)
    owners = torch.repeat_interleave(sizes)
    sources = torch.arange(len(owners), device=DEVICE).repeat(4)
    own = owners[sources]
    targets = (sizes.cumsum(0) - sizes)[own] + torch.randint_like(own, 2**20) % sizes[own]
    edges = torch.stack([sources, targets])

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        return geometric.global_mean_pool(model(x, edges), owners).square().sum()

    model = getattr(geometric, kind)(256, 256, 3).to(DEVICE)
    x = torch.randn(len(owners), 256, device=DEVICE)
    run(f"Batches: {kind}, {count} graphs", model, "convs.1", x, owners, loss)


def main() -> None:
    documents()
    for kind in ("GCN", "GAT", "GraphSAGE"):
        graphs(kind, 300)
    graphs("GCN", 3000)
