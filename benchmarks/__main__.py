"""Run each `bench_<suite>.py`, or those named on the command line."""

import importlib
import os
import platform
import sys
from pathlib import Path

# Without these, glibc's page faults make equal work differ by up to 20%, by order.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_MAX_": "0"}


def main() -> None:
    if not ALLOCATOR.items() <= os.environ.items():
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        os.execve(sys.executable, command, {**os.environ, **ALLOCATOR})

    os.environ["HF_HUB_OFFLINE"] = "1"  # some of transformers' models would look for kernels there
    import torch

    from benchmarks.harness import DEVICE

    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No suite {', '.join(sorted(unknown))}. There are: {', '.join(known)}.")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {platform.machine()}, {DEVICE}, one thread")
    for suite in sys.argv[1:] or known:
        importlib.import_module(f"benchmarks.bench_{suite}").main()


if __name__ == "__main__":
    main()
