import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "route_then_remove.py"


def removes_one_skill(forget_before, forget_after, retain_before, retain_after):
    return min(forget_before, retain_before) >= 90 and forget_after <= 5 and retain_after >= 93


def test_routing_removes_five_digits_and_the_controls_do_not(tmp_path):
    printed = subprocess.run(
        [sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, encoding="utf-8", check=True
    ).stdout
    rows = re.findall(r"│ ([a-z ]+?) +│((?: +[\d.]+ │){4})", printed)
    verdicts = {name: removes_one_skill(*map(float, row.split("│")[:4])) for name, row in rows}
    assert verdicts == {"routing": True, "no routing": False, "data filtering": False}
    assert (tmp_path / "outputs" / "route_then_remove.png").read_bytes().startswith(b"\x89PNG")
