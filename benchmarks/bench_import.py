"""What `import gradwire` adds to `import torch`."""

import statistics
import subprocess
import sys
import tempfile

SCRIPT = """
import sys, time, torch
if sys.argv[1:]:
    sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], True
start = time.perf_counter()
import gradwire
middle = time.perf_counter()
from gradwire import *
print(middle - start, time.perf_counter() - start)
"""


def milliseconds(*arguments: str) -> list[float]:
    """Return the median time to import gradwire, and to load all of it, in new interpreters."""
    command = [sys.executable, "-E", "-c", SCRIPT, *arguments]
    runs = [map(float, subprocess.check_output(command).split()) for _ in range(5)]
    return [1e3 * statistics.median(times) for times in zip(*runs, strict=True)]


def main() -> None:
    print("\nAdded to `import torch`, in ms")
    with tempfile.TemporaryDirectory() as empty:
        for cache, arguments in {"with": (), "without": (empty,)}.items():
            titles = ("import gradwire", "then using every name")
            for title, time in zip(titles, milliseconds(*arguments), strict=True):
                print(f"  {f'{title}, {cache} cached bytecode':<58}{time:6.0f}", flush=True)
