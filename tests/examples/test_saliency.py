import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "saliency.py"


def test_the_maps_equal_captums_and_autograds_on_pretrained_models(tmp_path, monkeypatch, capsys):
    pytest.importorskip("timm")
    picture = tmp_path / "maps.png"
    monkeypatch.setattr(sys, "argv", ["saliency", "--out", str(picture)])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    printed = capsys.readouterr().out
    rows = re.findall(r"largest value (\S+), off Captum by (\S+)", printed)
    assert len(rows) == 4 and all(float(top) > 0.1 and float(gap) <= 1e-5 for top, gap in rows)
    rows = re.findall(r"largest value (\S+), off autograd by (\S+)", printed)
    assert len(rows) == 2 and all(float(top) > 0.01 and float(gap) <= 1e-6 for top, gap in rows)
    assert "bow tie" in printed and picture.read_bytes().startswith(b"\x89PNG")
