"""Tests of shape ids, source names and image paths."""

import shutil
from pathlib import Path

from retrieval import ShapeIndex


def test_add_after_replacement_or_removal_does_not_reuse_ids(index, generate_blobs):
    polygons = generate_blobs(6)
    assert index.add(polygons[:2], "a") == [1, 2]
    assert index.add(polygons[2:4], "b") == [3, 4]
    assert index.search(polygons[2])[0].id == 3
    assert index.add(polygons[4:5], "b") == [5]
    assert index.remove(ids=[1, 99]) == 1
    assert sorted(match.id for match in index.search(polygons[2])) == [2, 5]
    assert index.remove(["a", "b"]) == 2
    assert (len(index), index.list_sources(), index.search(polygons[0])) == (0, [], [])
    assert index.add(polygons[:1]) + index.add(polygons[:1]) == [6, 7] and len(index) == 2


def test_add_with_same_filename_in_two_directories_creates_two_sources(
    index, generate_blobs, make_instances, tmp_path, monkeypatch
):
    for directory in ("one", "two", "one"):
        (tmp_path / directory).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / directory)
        Path("a.png").touch()
        index.add(make_instances(generate_blobs(3), source=Path("a.png")))
    assert len(index) == 6
    assert {source.image.parent.name for source in index.list_sources()} == {"one", "two"}


def test_moved_index_resolves_image_paths(tmp_path, generate_blobs):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.png").touch()
    with ShapeIndex(tmp_path / "project/index") as index:
        index.add(generate_blobs(2), "a", image=tmp_path / "project/a.png")

    # The index is copied without the image, to a path with characters that a URI must escape.
    shutil.copytree(tmp_path / "project/index", tmp_path / "other/copy ?#%")
    with ShapeIndex(tmp_path / "other/copy ?#%") as index:
        assert index.search(1)[0].image == tmp_path / "project/a.png"

    # The index is moved together with the image.
    (tmp_path / "project").rename(tmp_path / "moved")
    with ShapeIndex(tmp_path / "moved/index") as index:
        assert index.search(1)[0].image == tmp_path / "moved/a.png"
        assert index.name_for(tmp_path / "moved/a.png") == "a"
