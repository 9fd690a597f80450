"""The `two_ranks` marker: each case runs once on each rank, and a failure stays its own."""

import os
import subprocess
import sys

import pytest

from tests.pages import ROOT

CASES = """
import os
import pytest
from torch import distributed as dist

@pytest.mark.two_ranks
@pytest.mark.parametrize("case", ["first", "raises", "dies", "last", "deselected"])
def test_case(case):
    with open("runs", "a") as runs:
        print(case, dist.get_rank(), file=runs)
    dist.barrier()
    if dist.get_rank() == 1 and case == "dies":
        os._exit(3)
    if dist.get_rank() == 1 and case == "raises":
        raise ValueError("on one rank")
    dist.barrier()
"""


@pytest.mark.slow
def test_each_case_runs_once_and_has_its_own_outcome(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES, "utf-8")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-n2", "-k", "not desel"]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 failed, 2 passed" in done.stdout
    assert "ValueError: on one rank" in done.stdout
    assert sorted((tmp_path / "runs").read_text("utf-8").splitlines()) == [
        f"{case} {rank}" for case in ("dies", "first", "last", "raises") for rank in (0, 1)
    ]
