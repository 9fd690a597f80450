"""Run the body of a test marked `two_ranks` or `four_ranks` in real gloo processes on loopback.

Starting processes is slow, so the first such test of a module runs all of that module's selected
ones in one set of processes. Their outcomes go to files, where every xdist worker finds them.

These tests may be parametrized with anything that pickles. Of the fixtures, only
`usefixtures("float64")` reaches the ranks.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock
from torch import distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

MARKS = {"two_ranks": 2, "four_ranks": 4}
# Imports are most of a rank's time, so the ranks are forked from a server that has done only those.
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", __name__]
multiprocessing.set_forkserver_preload(PRELOADED)


class Case(NamedTuple):
    """One test. Each rank writes a file for it into `folder`: empty, or with a traceback."""

    run: Callable[[], None]
    dtype: torch.dtype
    folder: Path

    def outcomes(self):
        return {path.name: path.read_text("utf-8") for path in sorted(self.folder.iterdir())}


def _join(rank, store, count):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=180), count, rank)


def _run_on_rank(rank, cases, store, count):
    _join(rank, store, count)
    for case in cases:
        outcome = case.folder / f"rank {rank}"
        torch.manual_seed(0)
        torch.set_default_dtype(case.dtype)
        try:
            case.run()
            dist.barrier()
        except BaseException:  # pytest's own failures are no `Exception`
            outcome.write_text(traceback.format_exc(), "utf-8")
            sys.exit(1)  # the other rank may be waiting in a collective, so neither can go on
        outcome.touch()
        dist.barrier()
    dist.destroy_process_group()


def _spawn(cases, count):
    """Run `cases` up to the first that fails. Those after it are left without an outcome."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = cases, Path(folder, "store"), count
            start_processes(_run_on_rank, arguments, count, start_method="forkserver")
        except ProcessException as error:
            if not any(text for case in cases for text in case.outcomes().values()):
                # A rank died without a traceback. Blame the case that it was in.
                unfinished = (case for case in cases if len(case.outcomes()) < count)
                (next(unfinished, cases[-1]).folder / "crash").write_text(str(error), "utf-8")


def _case(item, folder):
    folder.mkdir(exist_ok=True)
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    dtype = torch.float64 if "float64" in item.fixturenames else torch.float32
    return Case(functools.partial(item.function, **arguments), dtype, folder)


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))


def ranks_of(item):
    """Return how many ranks a test is marked for, or 0."""
    return max((n for mark, n in MARKS.items() if item.get_closest_marker(mark)), default=0)


def run_on_ranks(item, root):
    """Pass or fail as `item` does on the ranks. `root` is a folder that all workers share."""
    # Every xdist worker collects the same tests in the same order, so their numbers agree.
    cases = {
        other: _case(other, root / str(number))
        for number, other in enumerate(item.session.items)
        if other.path == item.path and ranks_of(other) == ranks_of(item) and not _is_skipped(other)
    }
    with FileLock(root / f"{item.module.__name__}.lock"):
        while not (outcomes := cases[item].outcomes()):
            _spawn([case for case in cases.values() if not case.outcomes()], ranks_of(item))
    if failures := [f"{name}: {text}" for name, text in outcomes.items() if text]:
        pytest.fail("\n".join(failures), pytrace=False)


def _return_from_rank(rank, work, folder):
    _join(rank, folder / "store", 2)
    try:
        torch.save(work(), folder / str(rank))
        dist.barrier()
    finally:
        dist.destroy_process_group()


def on_two_ranks(work):
    """For benchmarks: return what `work()`, which must pickle, returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_return_from_rank, (work, Path(folder)), nprocs=2)
        return [torch.load(Path(folder) / str(rank)) for rank in range(2)]
