import pytest

from tests.examples.scripts import is_png, load

pytestmark = pytest.mark.slow


def test_the_real_model_trains_and_ablation_costs_python_more(tmp_path, monkeypatch):
    options = ["--steps", "4", "--test-rows", "8", "--out", str(tmp_path / "a.png")]
    stages = load("finetune_with_trainer", monkeypatch).main(options)["routing"]
    before, trained, ablated = stages.values()
    assert trained["English"] < before["English"] < 5
    assert ablated["Python"] - trained["Python"] > max(ablated["English"] - trained["English"], 0)
    assert is_png(tmp_path / "a.png")
