"""Time and weigh several ways of doing one step, side by side."""

import gc
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's own chatter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Step = Callable[[], object]

# BENCH_CLOCK=cpu counts this process's CPU time, which is steadier on a busy machine.
_clock = time.process_time if os.environ.get("BENCH_CLOCK") == "cpu" else time.perf_counter


def _seconds(step: Step, repeat: int) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = _clock()
    for _ in range(repeat):
        step()
    torch.get_device_module(DEVICE).synchronize()
    return (_clock() - start) / repeat


def compare(
    title: str, plain: Step, others: Mapping[str, Step], rounds: int = 15, repeat: int = 1
) -> dict[str, float]:
    """Print and return each step's time over `plain`'s: the median of the rounds' ratios.

    Each round runs the steps in a new order, and `plain` twice, as a control.
    """
    steps = {"plain": plain, "plain again (control)": plain, **others}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        _seconds(step, max(2, repeat))
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(steps), len(steps)):
            times[name].append(_seconds(steps[name], repeat))
    base = times.pop("plain")
    ratios = {
        name: statistics.median(t / b for t, b in zip(seen, base, strict=True))
        for name, seen in times.items()
    }
    _table(f"{title} (plain: {statistics.median(base) * 1e3:.3g} ms)", ratios)
    return ratios


def peak_bytes(step: Step, steps: int = 3) -> int:
    """Return the peak of tensor memory allocated over consecutive steps, the collector off."""
    step()
    gc.collect()
    gc.disable()
    try:
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            for _ in range(steps):
                step()
            return torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            for _ in range(steps):
                step()
    finally:
        gc.enable()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def compare_memory(title: str, plain: Step, others: Mapping[str, Step]) -> dict[str, float]:
    """Print and return each step's peak memory over `plain`'s."""
    base = peak_bytes(plain)
    ratios = {name: peak_bytes(step) / base for name, step in others.items()}
    _table(f"{title}, peak memory (plain: {base / 2**20:.0f} MiB)", ratios)
    return ratios


def _table(title: str, ratios: Mapping[str, float]) -> None:
    print(f"\n{title}")
    for name, ratio in ratios.items():
        print(f"  {name:<58}{ratio:6.2f}", flush=True)
