"""What watching costs a training step."""

import gc
import tracemalloc
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradwire as gw
from benchmarks.harness import DEVICE, Step, compare, compare_memory
from benchmarks.workloads import example_losses, gpt2, narrow_llama, tiny_mlp, tokens

EVERY = 50


def trainer(build: Callable[[], nn.Module], loss: Callable[[nn.Module], Tensor], **watch) -> Step:
    """Return one AdamW step of a new model, which is watched if there are any options."""
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if watch:
        gw.watch(model, **watch)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def tensor_bytes() -> int:
    """Return the size of all live tensors."""
    gc.collect()
    return sum(item.nbytes for item in gc.get_objects() if type(item) is Tensor)


def long_run() -> None:
    """Print what a run holds in Python objects and in tensors, as it goes on."""
    x = torch.randn(2, 4, device=DEVICE)
    step = trainer(lambda: nn.Linear(4, 4).to(DEVICE), lambda model: model(x).sum(), every=1)
    step()
    before = tensor_bytes()
    print("\nKept by watching every step of one layer, in KiB")
    tracemalloc.start()
    for count in range(2, 10_001):
        step()
        if count in (1_000, 2_000, 5_000, 10_000):
            size = tensor_bytes() - before + tracemalloc.get_traced_memory()[0]
            print(f"  {f'after {count:,} steps':<58}{size / 1024:6.0f}", flush=True)
    tracemalloc.stop()


def main() -> None:
    ids, x = tokens(), torch.randn(32, 64, device=DEVICE)

    def gpt(**watch) -> Step:
        return trainer(gpt2, lambda model: example_losses(model, ids).mean(), **watch)

    def mlp(**watch) -> Step:
        return trainer(tiny_mlp, lambda model: model(x).square().mean(), **watch)

    plain, watched = gpt(), {"every step": gpt(every=1)}
    others = {
        "every step, updates=False": gpt(every=1, updates=False),
        "a step between watched ones": gpt(every=10**9),
    }
    ratios = compare("Watching GPT-2", plain, watched | others, rounds=21)
    # A round of fifty steps would take minutes, and is made of just these two kinds.
    mean = (ratios["every step"] + (EVERY - 1) * ratios["a step between watched ones"]) / EVERY
    print(f"  {f'every={EVERY}, from those two':<58}{mean:6.2f}")
    compare_memory("Watching GPT-2", plain, watched)
    few = tokens(8, 8, vocabulary=64)

    def llama(**watch) -> Step:
        return trainer(narrow_llama, lambda model: example_losses(model, few).mean(), **watch)

    others = {"every step": llama(every=1), 'on_finding="warn"': llama(on_finding="warn")}
    compare("Watching a Llama of width 16", llama(), others, rounds=9, repeat=16)
    others = {"every step": mlp(every=1), f"every={EVERY}": mlp(every=EVERY)}
    compare("Watching a tiny MLP", mlp(), others, rounds=9, repeat=EVERY)
    long_run()
