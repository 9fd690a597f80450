"""Routing under `torch.compile` and under two-rank DDP, each beside the same stack without it."""

import contextlib
import copy
import io
from collections.abc import Callable

import torch
from torch import nn
from torch.profiler import profile

import gradwire as gw
from benchmarks.bench_routing import Workload, language_model
from benchmarks.harness import Step, compare
from tests.ranks import on_two_ranks


def step_of(work: Workload, wrap: Callable[[nn.Module], nn.Module], routed: bool) -> Step:
    model = wrap(copy.deepcopy(work.model))
    router = gw.route(model, work.regions) if routed else None

    def step() -> None:
        with router.batch(work.weights) if router else contextlib.nullcontext():
            loss = work.losses(model, work.x).sum()
        loss.backward()
        model.zero_grad()

    return step


def collectives(step: Step) -> int:
    with profile() as run:
        step()
    return sum(event.name.startswith("c10d::") for event in run.events())


def one_rank() -> str:
    work = language_model()
    plain, routed = (step_of(work, nn.parallel.DistributedDataParallel, r) for r in (False, True))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        compare("DDP on two gloo ranks: GPT-2", plain, {"gw.route, hard halves": routed}, rounds=9)
        print(f"  collectives in a step: {collectives(plain)} plain, {collectives(routed)} routed")
    return printed.getvalue()


def main() -> None:
    work = language_model()
    plain, routed = (
        step_of(work, lambda m: torch.compile(m, fullgraph=True), r) for r in (False, True)
    )
    compare("torch.compile with Inductor: GPT-2", plain, {"gw.route, hard halves": routed})
    print(on_two_ranks(one_rank)[0], end="")
