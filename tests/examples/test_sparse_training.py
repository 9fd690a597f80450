import pytest

from tests.examples.scripts import is_png, load

pytestmark = pytest.mark.slow


def test_rigl_moves_its_weights_to_the_ink_and_beats_a_static_mask(tmp_path, monkeypatch):
    options = ["--sparsities", "0.995", "--seeds", "1", "--steps", "300"]
    example = load("sparse_training", monkeypatch)
    accuracies, models = example.main([*options, "--out", str(tmp_path / "a.png")])
    assert accuracies["RigL", 0.995] > max(accuracies["static", 0.995], 80)
    static, rigl = (models[method, 0.995][0].weight != 0 for method in ("static", "RigL"))
    assert static.sum() == 784 * 300 * 0.005 >= rigl.sum() > 0.9 * static.sum()
    centres = [mask.view(300, 28, 28)[:, 6:22, 6:22].sum() for mask in (static, rigl)]
    assert centres[1] > 1.5 * centres[0]
    assert is_png(tmp_path / "a.png")
