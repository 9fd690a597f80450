import pytest

from tests.examples.scripts import is_png, load


@pytest.mark.slow
def test_gradients_find_most_wrong_labels(tmp_path, monkeypatch):
    picture = tmp_path / "found.png"
    found = load("find_bad_labels", monkeypatch).main(["--seeds", "1", "--out", str(picture)])
    assert found["gradient norm"][0] > 80  # chance is 10
    assert is_png(picture)
