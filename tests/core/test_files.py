import pytest

from gradwire.core.files import replacing


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_earlier_file_and_no_other(tmp_path, failure):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(failure), replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_text() == "old"  # what a kill would leave
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_stay(tmp_path):
    (path := tmp_path / "a").write_text("old")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"report\.json"):
        replacing(tmp_path / "missing" / "report.json").__enter__()
