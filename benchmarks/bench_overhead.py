"""Routing on steps that are all overhead, so that the ratios show what its Python costs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import gradwire as gw
from benchmarks.bench_routing import Workload
from benchmarks.harness import DEVICE, Step, compare
from benchmarks.workloads import example_losses, narrow_llama, tiny_mlp, tokens

REGION = [gw.hidden_units("**.mlp", slice(0, 8)), gw.heads("**.self_attn", [0])]


class EmptyMode(TorchFunctionMode):
    """The least that seeing every op can cost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def llama(layers: int = 16) -> Workload:
    scattered = torch.tensor([False, True, False, False, True, False, True, False], device=DEVICE)
    ids = tokens(8, 8, vocabulary=64)
    return Workload(narrow_llama(layers), ids, example_losses, REGION, first=scattered)


def llama_steps(work: Workload) -> dict[str, Step]:
    def isolated(model: nn.Module) -> Callable[[], Any]:
        split, retain = gw.isolate(model, REGION), work.first.roll(1)
        return lambda: split.batch(forget=work.first, retain=retain)

    flagged = torch.rand(8, 8, device=DEVICE) < 0.4
    by_token = {"first": gw.per_token(flagged), "second": gw.per_token(~flagged)}
    return {
        "gw.route, hard weights, 3 scattered examples of 8": work.routed(work.weights),
        "gw.route, hard weights for each token": work.routed(by_token),
        "gw.isolate, 3 to forget and 3 to retain": work.under(isolated),
        "gw.route, one MLP and no other region": work.routed(
            {"one": work.first}, {"one": "model.layers.3.mlp"}
        ),
        "one backward per region": work.backward_per_region,
        "an empty TorchFunctionMode": work.under(lambda model: EmptyMode),
    }


def tiny() -> Workload:
    x = torch.randn(64, 64, device=DEVICE)
    return Workload(tiny_mlp(), x, lambda m, x: m(x).sum(1), "4", "10")


def main() -> None:
    work = llama()
    compare("Overhead: Llama of width 16, 8 x 8 tokens", work.plain, llama_steps(work), rounds=41)
    work = llama(160)
    compare("Overhead: the same with ten times the layers", work.plain, llama_steps(work), rounds=5)
    work = tiny()
    steps = {**work.rivals(), "an empty TorchFunctionMode": work.under(lambda model: EmptyMode)}
    compare("Overhead: 8 x Linear(64, 64), two routed", work.plain, steps, rounds=41, repeat=20)
