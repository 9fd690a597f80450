import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "split_autoencoder.py"


def test_each_half_decodes_its_own_digits_better_only_with_routing(tmp_path):
    command = [sys.executable, SCRIPT, "--steps", "1200"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    rows = re.findall(r"^(.*), (\w+) half +(0\.\d+) +(0\.\d+)$", run.stdout, re.MULTILINE)
    lead = {(method, half): float(high) - float(low) for method, half, low, high in rows}
    gap = {method: (lead[method, "first"] - lead[method, "second"]) / 2 for method, _ in lead}
    assert gap["routing"] > 0.015 and abs(gap["no routing"]) < 0.007
    assert (tmp_path / "outputs" / "split_autoencoder.png").read_bytes().startswith(b"\x89PNG")
