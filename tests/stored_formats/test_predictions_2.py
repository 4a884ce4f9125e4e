"""A prediction directory of format version 2 keeps all its results, at a new location."""

import tarfile
from pathlib import Path

import pytest

import keras_ese as ese
from tests.prediction_helpers import read_coco, read_columns, read_measurements

OUT = Path("out")
EXPECTED_IMAGES = [("stack.tif", "1", ""), ("w0.png", "0", "1"), ("w1.png", "0", "")]


@pytest.fixture(autouse=True)
def extract_archives(tmp_path, monkeypatch):
    for name in ("format_1.tar.xz", "predictions_2.tar.xz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in Path("plate").glob("*.png"):
        (OUT / "yolo/images" / path.name).symlink_to(path.absolute())


def list_images():
    rows = read_columns(OUT, "images.csv", "source", "page", "segmented_channels")
    return [(Path(source).name, page, channels) for source, page, channels in rows]


def test_migration_restores_rows_of_all_runs_without_recomputing():
    stored_rows = read_measurements(OUT)
    for name, options in [
        ("stack.tif", {"page": 1}),
        ("w0.png", {"channels": [1], "pixel_size": 0.5}),
        ("w1.png", {}),
    ]:
        report = ese.predict("onnx", f"plate/{name}", OUT, formats=["csv", "coco"], **options)
        assert (report["already_done"], report["not_replaced"]) == (1, [])
        assert sorted(list_images()) == EXPECTED_IMAGES
    rows, coco = read_measurements(OUT), read_coco(OUT)
    new_cells = {"source": str(Path("plate/w1.png").absolute()), "segmented_channels": ""}
    assert rows[-len(stored_rows) :] == [row | new_cells for row in stored_rows]
    names = {category["id"]: category["name"] for category in coco["categories"]}
    coco_names = [names[annotation["category_id"]] for annotation in coco["annotations"]]
    assert coco_names == [row["class"] for row in rows]
    assert [image.get("pixel_size") for image in coco["images"]] == [None, 0.5, None]
    assert {image["model"] for image in coco["images"]} == {coco["info"]["model"]}


@pytest.mark.parametrize(("channel", "added_images"), [(1, []), (2, [("w0.png", "0", "2")])])
def test_migrated_channel_is_replaced_only_by_same_channel(channel, added_images):
    ese.predict("onnx", "plate/w0.png", OUT, formats="csv", channels=[channel], min_score=0.2)
    assert sorted(list_images()) == sorted(EXPECTED_IMAGES + added_images)


def test_migration_replaces_yolo_links_by_copies():
    ese.predict("onnx", "plate/w1.png", OUT, formats="csv")
    for path in Path("plate").glob("*.png"):
        copy_path = OUT / "yolo/images" / path.name
        assert not copy_path.is_symlink() and copy_path.read_bytes() == path.read_bytes()
