import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "sharded_training.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def test_two_ranks_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    printed = subprocess.check_output(
        [*torchrun, SCRIPT, "--steps=150"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": interface},
        encoding="utf-8",
        timeout=300,
    )
    figures = re.findall(r"forget ([\d.]+)%, retain ([\d.]+)%", printed)
    (forget_before, _), (forget_after, retain_after) = [map(float, pair) for pair in figures]
    assert forget_before >= 90 and forget_after <= 5 and retain_after >= 93
