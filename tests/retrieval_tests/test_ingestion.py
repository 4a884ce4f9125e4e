"""Tests of the identity of sources, and of what an index keeps when they are added again."""

import hashlib
import json
import os
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

from keras_ese.cli import app
from keras_ese.common.files import JOURNAL_FILENAME
from keras_ese.errors import ConfigError
from keras_ese.imaging.identity import compute_content_digest
from keras_ese.pipelines.indexing import add_to_index
from retrieval import Filter, ShapeIndex, image_files


def draw_bars(count, height=20):
    pixels = np.zeros((80, 120), np.uint8)
    for bar in range(count):
        pixels[10 : 10 + height, 5 + 20 * bar : 15 + 20 * bar] = 200
    return pixels


def write_image(path, count, height=20, **options):
    """Write an uncompressed TIFF, so that all images have the same size in bytes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, draw_bars(count, height), **options)


def write_calibrated_image(path, count):
    write_image(path, count, imagej=True, resolution=(2, 2), metadata={"unit": "um"})


def write_predictions(directory, images, table=None):
    """Write an output directory of `predict` with one 10 x 10 square for each of `images`."""
    Path(directory, "coco").mkdir(parents=True)
    Path(directory, JOURNAL_FILENAME).touch()
    square = {"category_id": 1, "segmentation": [[0, 0, 10, 0, 10, 10, 0, 10]], "score": 0.5}
    content = {
        "categories": [{"id": 1, "name": "a"}],
        "images": [
            {"id": row, "file_name": "a.tif", "height": 80, "width": 120, **image}
            for row, image in enumerate(images)
        ],
        "annotations": [{"image_id": row, **square} for row in range(len(images))],
    }
    Path(directory, "coco/annotations.json").write_text(json.dumps(content))
    if table:
        Path(directory, "images.csv").write_text(table)


def describe_image(path, **attributes):
    digest = compute_content_digest(Path(path))
    return {"path": f"../{path}", "digest": digest, "model": "m", **attributes}


def read_shapes(path="ix"):
    with ShapeIndex(path, create=False) as index:
        return index.shapes()


def count_shapes(path="ix"):
    return Counter(shape.source for shape in read_shapes(path))


def run_command(command):
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def downgrade_index(path="ix"):
    """Reduce an index to the columns of format version 1."""
    with closing(sqlite3.connect(Path(path, "shapes.sqlite"))) as connection:
        connection.executescript(
            "DROP INDEX sources_by_digest; DROP INDEX sources_by_unit; PRAGMA user_version = 1;"
            "UPDATE sources SET stamp = 'version 1'"
        )
        for column in ("unit", "model", "source_fields", "digest", "file_state"):
            connection.execute(f"ALTER TABLE sources DROP COLUMN {column}")


@pytest.fixture
def add_images(model, tmp_path, monkeypatch):
    """A function that adds images with the fake model. Its fingerprint is the model's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("keras_ese.pipelines.indexing.compute_fingerprint", lambda name, _: name)

    def add_images(inputs, index_path="ix", name="m", **options):
        return add_to_index(index_path, inputs, model=name, load_model=lambda _: model, **options)

    return add_images


def test_add_stores_each_page_and_channel_selection_as_source(add_images):
    tifffile.imwrite("stack.tif", [draw_bars(1), draw_bars(2)], photometric="minisblack")
    Image.fromarray(np.dstack([draw_bars(count) for count in (3, 4, 5)])).save("rgb.png")
    add_images("stack.tif")
    assert add_images("stack.tif", page=1)["sources_unchanged"] == 1
    for channel, page in (0, None), (2, None), (2, 0):
        add_images("rgb.png", channels=[channel], page=page)
    assert count_shapes() == {
        "stack.tif[0]": 1,
        "stack.tif[1]": 2,
        "rgb.png[channels 0]": 3,
        "rgb.png[channels 2]": 5,
    }
    assert len(run_command("index search ix rgb.png --channel 2")["results"]) == 5
    assert run_command("index remove ix rgb.png stack.tif[0]")["shapes"] == 2


def test_add_after_rename_keeps_ids_and_identical_files_stay_distinct(add_images, model):
    for name in "ab":
        write_image(f"old/{name}.tif", 2)
    add_images("old")
    Path("old").rename("new")
    assert add_images("new")["sources_unchanged"] == model.calls == 2
    assert [(shape.id, shape.source) for shape in read_shapes()] == [
        *((shape_id, "new/a.tif") for shape_id in (1, 2)),
        *((shape_id, "new/b.tif") for shape_id in (3, 4)),
    ]
    shutil.copytree("new", "copy")
    assert add_images("copy")["shapes"] == 8


def test_add_with_new_image_at_previous_path_keeps_fields_with_moved_image(add_images):
    write_image("plates/current/a.tif", 1)
    add_images("plates/current", fields={"plate": 1})
    Path("plates/current").rename("plates/done")
    write_image("plates/current/a.tif", 2)
    add_images("plates")
    assert [(shape.source, shape.fields) for shape in read_shapes()] == [
        ("plates/done/a.tif", {"plate": 1}),
        *[("plates/current/a.tif", {})] * 2,
    ]


@pytest.mark.parametrize("is_version_1", [False, True])
def test_index_moved_beside_other_image_keeps_its_own(add_images, monkeypatch, is_version_1):
    for directory, count in ("one", 1), ("two", 2):
        write_image(f"{directory}/images/a.tif", count)
        os.utime(f"{directory}/images/a.tif", (1e9, 1e9))
    original_path = Path("one/images/a.tif").absolute()
    monkeypatch.chdir("one")
    add_images("images")
    if is_version_1:
        downgrade_index()
    Path("ix").rename("../two/ix")
    monkeypatch.chdir("../two")
    assert read_shapes()[0].image == original_path
    assert add_images("images")["shapes"] == 3
    original_path.unlink()
    assert add_images("images")["shapes"] == 3 and read_shapes()[0].image is None


def test_version_1_index_recognizes_renamed_directory_by_outlines(add_images):
    write_image("old/a.tif", 2)
    write_image("other/a.tif", 2, height=30)
    add_images("old", pixel_size=0.5, fields={"plate": 1})
    downgrade_index()
    Path("old").rename("new")
    assert add_images(["other", "new"])["shapes"] == 4
    shape = read_shapes()[0]
    assert (shape.id, shape.source, shape.pixel_size) == (1, "new/a.tif", 0.5)
    assert shape.fields == {"plate": 1}


def test_version_1_stamp_spares_segmentation_and_keeps_removals(add_images, model):
    write_image("a.tif", 2)
    add_images("a.tif", pixel_size=0.5, fields={"plate": 1})
    run_command("index remove ix --id 1")
    downgrade_index()
    status = Path("a.tif").stat()
    inputs = ("m", None, (status.st_size, status.st_mtime_ns)), {}, 0.5, {"plate": 1}
    with closing(sqlite3.connect("ix/shapes.sqlite")) as connection, connection:
        stamp = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        connection.execute("UPDATE sources SET stamp = ?", [stamp])
    result = add_images("a.tif")
    assert (result["sources_unchanged"], result["shapes"], model.calls) == (1, 1, 1)


def test_add_and_search_do_not_hash_unmodified_files(add_images, monkeypatch):
    write_image("images/a.tif", 1)
    add_images("images")
    monkeypatch.setattr(image_files, "_hash_file", pytest.fail)
    assert add_images("images")["sources_unchanged"] == 1
    assert run_command("index search ix images/a.tif")["results"][0]["matches"][0]["image"]


def test_add_of_parent_directory_keeps_fields_pixel_size_and_ids(add_images):
    write_image("plates/1/a.tif", 2)
    write_image("plates/2/a.tif", 1)
    add_images("plates/1", fields={"plate": 1}, pixel_size=0.5, unit="um", min_score=0.2)
    add_images("plates", fields={"batch": "x"})
    assert [(shape.id, shape.fields, shape.pixel_size, shape.unit) for shape in read_shapes()] == [
        *((shape_id, {"plate": 1, "batch": "x"}, 0.5, "um") for shape_id in (1, 2)),
        (3, {"batch": "x"}, 1, "px"),
    ]
    write_image("plates/1/a.tif", 3)
    assert add_images("plates")["sources_replaced"] == 1
    shape = read_shapes()[-1]
    assert (shape.id, shape.fields, shape.pixel_size) == (6, {"plate": 1, "batch": "x"}, 0.5)


def test_add_with_new_pixel_size_updates_search_and_keeps_ids(add_images, monkeypatch):
    monkeypatch.setattr("retrieval.search.ann_index._MIN_CANDIDATE_COUNT", 1)
    write_image("a.tif", 1)
    add_images("a.tif", pixel_size=0.5, sensitive_to=["size"])
    with ShapeIndex("ix") as index:
        shape = index.get(1)
        index.add([shape.polygon] * 9, pixel_size=1.5)
        assert index.search(shape.polygon, 1, pixel_size=4)[0].id != 1
        add_images("a.tif", pixel_size=4)
        [match] = index.search(shape.polygon, 1, pixel_size=4)
    assert (match.id, match.distance) == (1, 0) and match.area == pytest.approx(64 * shape.area)


@pytest.mark.parametrize("is_version_1", [False, True])
def test_add_with_other_model_requires_overwrite(add_images, model, is_version_1):
    write_image("a.tif", 3)
    add_images("a.tif", fields={"plate": 1})
    if is_version_1:
        downgrade_index()
    segment = model.segment
    model.segment = lambda image, min_score, **_: segment(image)[:0]
    result = add_images("a.tif", name="broken")
    assert result["shapes"] == 3 and "--overwrite" in result["failed"]["a.tif"]
    assert add_images("a.tif", name="broken", overwrite=True)["shapes"] == 0
    model.segment = segment
    add_images("a.tif")
    assert [shape.fields for shape in read_shapes()] == [{"plate": 1}] * 3


def test_add_with_model_does_not_replace_labels(image_dataset_directory, add_images):
    add_to_index("ix", "data")
    assert len(add_images("data/images")["failed"]) == 4
    assert [shape.score for shape in read_shapes()] == [None] * 12


def test_add_of_predictions_keeps_pages_units_and_identity(add_images):
    tifffile.imwrite("a.tif", [draw_bars(1), draw_bars(2)], photometric="minisblack")
    write_predictions("first", [describe_image("a.tif", page=0, pixel_size=2, unit="nm")])
    write_predictions("second", [describe_image("a.tif", page=1, channels=[0])])
    write_predictions("third", [describe_image("a.tif", page=0, model="other")])
    add_to_index("ix", ["first", "second"])
    assert [(shape.source, shape.area, shape.unit) for shape in read_shapes()] == [
        ("a.tif[0]", 400, "nm"),
        ("a.tif[1][channels 0]", 100, "px"),
    ]
    assert "another model" in add_to_index("ix", "third")["failed"]["a.tif[0]"]
    Path("a.tif").rename("b.tif")
    write_predictions("renamed", [describe_image("b.tif", page=0, pixel_size=2, unit="nm")])
    assert add_to_index("ix", ["renamed", "first"])["shapes"] == 2
    assert read_shapes()[0].image.name == "b.tif"


def test_add_of_predictions_of_missing_identical_files_keeps_both(add_images):
    for name in "ab":
        write_image(f"images/{name}.tif", 1)
    write_predictions("out", [describe_image(f"images/{name}.tif") for name in "ab"])
    shutil.rmtree("images")
    assert [add_to_index("ix", "out")["shapes"] for _ in range(2)] == [2, 2]


def test_add_of_earlier_predictions_reads_unit_from_table(add_images):
    write_image("a.tif", 1)
    table = "source,page,count,width,height,pixel_size,unit\n/moved/a.tif,0,1,120,80,3,mm\n"
    write_predictions("out", [{"file_name": "../../a.tif"}], table)
    add_to_index("ix", "out")
    assert [(shape.source, shape.area, shape.unit) for shape in read_shapes()] == [
        ("a.tif", 900, "mm")
    ]


def test_sizes_in_different_units_are_never_compared(add_images):
    write_calibrated_image("images/calibrated.tif", 1)
    write_image("images/plain.tif", 1)
    add_images("images")
    add_images("images", "sized", sensitive_to=["size"])
    with ShapeIndex("ix") as index:
        calibrated, plain = index.shapes()
        assert (calibrated.unit, calibrated.area) == ("um", pytest.approx(plain.area / 4))
        assert [match.size_ratio for match in index.search(1)] == [pytest.approx(1), None]
        with pytest.raises(ConfigError, match="px, um"):
            index.shapes(Filter(min_area=1))
        assert [shape.id for shape in index.shapes(Filter(min_area=1, unit="px"))] == [2]
    with ShapeIndex("sized") as index:
        assert [match.id for match in index.search(plain.polygon)] == [2]
        assert [match.id for match in index.search(plain.polygon, pixel_size=1)] == [1]
        with pytest.raises(ConfigError, match="measured in 'nm'"):
            index.search(plain.polygon, pixel_size=1, unit="nm")
        with pytest.raises(ConfigError, match="px, um"):
            index.outliers()
    write_calibrated_image("query.tif", 1)
    [result] = run_command("index search sized query.tif --model m")["results"]
    assert [(match["id"], match["distance"]) for match in result["matches"]] == [(1, 0)]


def test_add_with_latin_1_file_name_stores_image(add_images):
    path = Path(os.fsdecode(b"images/caf\xe9.tif"))
    write_image(path, 2)
    assert [add_images("images")["shapes_added"] for _ in range(2)] == [2, 0]
    shape = read_shapes()[0]
    assert (shape.source, shape.image) == (r"images/caf\xe9.tif", path.absolute())
    write_predictions("out", [describe_image(path)])
    assert add_to_index("other", "out")["shapes"] == 1
    assert read_shapes("other")[0].image == path.absolute()
    assert run_command(f"index remove ix {path}")["shapes_removed"] == 2


def test_add_of_predictions_of_deleted_copy_does_not_take_source_of_original(add_images):
    for name in "ab":
        write_image(f"{name}.tif", 1)
    write_predictions("first", [describe_image("b.tif")])
    write_predictions("second", [describe_image("a.tif"), describe_image("b.tif")])
    Path("a.tif").unlink()
    add_to_index("ix", ["first", "second"])
    assert [shape.image for shape in read_shapes()] == [Path("b.tif").absolute(), None]


def test_add_of_predictions_ignores_header_of_other_file_at_their_path(add_images):
    tifffile.imwrite("a.tif", [draw_bars(1), draw_bars(2)], photometric="minisblack")
    write_predictions("out", [describe_image("a.tif", page=0)])
    write_calibrated_image("a.tif", 1)
    add_to_index("ix", "out")
    assert [(shape.image_options, shape.unit) for shape in read_shapes()] == [({"page": 0}, "px")]
