import pytest

from keras_ese.common.files import write_atomically


@pytest.mark.parametrize("durable", [True, False])
def test_write_atomically_replaces_file_when_block_ends(tmp_path, durable):
    path = tmp_path / "result.json"
    path.write_text("old")
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.suffix == ".json"
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_interrupted_preserves_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_with_custom_temporary_path_creates_parent_directories(tmp_path):
    path = tmp_path / "a" / "b" / "result.json"
    with write_atomically(path, tmp_path / "worker.tmp") as temporary_path:
        assert temporary_path == tmp_path / "worker.tmp"
        temporary_path.write_text("new")
    assert path.read_text() == "new"
    assert not temporary_path.exists()
