"""Run a function in two real gloo processes on loopback."""

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist


def _rank(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=180), 2, rank)
    try:
        torch.save(work(), folder / str(rank))
        dist.barrier()
    finally:
        dist.destroy_process_group()


def on_two_ranks(work):
    """Return what `work()`, a function at the top of a module, returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (work, Path(folder)), nprocs=2)
        return [torch.load(Path(folder) / str(rank)) for rank in range(2)]
