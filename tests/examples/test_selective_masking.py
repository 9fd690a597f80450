import pytest

from tests.examples.scripts import is_png, load

pytestmark = pytest.mark.slow


def test_ablation_removes_python_though_a_fifth_is_unlabelled(monkeypatch):
    example = load("selective_masking", monkeypatch)
    training, held_out = zip(*example.corpora(), strict=True)
    model = example.train(*training, "masking", 0.2, seed=0, steps=600)
    english, python, english_ablated, python_ablated = example.measure(model, held_out)
    assert python_ablated > python + 1.5
    assert english_ablated < min(english, 2.4)


def test_every_method_is_run_and_drawn(tmp_path, monkeypatch):
    options = ["--seeds", "1", "--steps", "2", "--out", str(tmp_path / "a.png")]
    results = load("selective_masking", monkeypatch).main(options)
    assert len({tuple(losses[0].tolist()) for losses in results.values()}) == 7
    assert is_png(tmp_path / "a.png")
