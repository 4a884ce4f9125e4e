"""`predict` and `index add` agree on the channels and the calibration of an image."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

from keras_ese.errors import ImageError
from keras_ese.imaging.video import write_video
from keras_ese.pipelines.indexing import add_to_index
from retrieval import ShapeIndex
from tests import prediction_helpers
from tests.prediction_helpers import (
    BlobPredictor,
    draw_squares,
    read_coco,
    read_columns,
    read_measurements,
    run_job,
)

OUT = Path("out")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def create_model(**scaling):
    """Return a model that takes one channel."""
    model = BlobPredictor()
    model.info = replace(model.info, scaling=replace(model.info.scaling, channels=1, **scaling))
    return model


def write_channels(path, square_counts, axes="CYX"):
    planes = np.vectorize(draw_squares, signature="()->(h,w)")(square_counts)
    tifffile.imwrite(path, planes, imagej=True, metadata={"axes": axes})


def add_images(model, index_path="ix", **options):
    name = prediction_helpers.__file__
    return add_to_index(index_path, "in", model=name, load_model=lambda _: model, **options)


def read_shapes(index_path="ix"):
    with ShapeIndex(index_path, create=False) as index:
        return index.shapes()


@pytest.mark.parametrize(
    ("square_counts", "axes", "channels_are_pages", "expected_counts"),
    [
        ([1, 3], "CYX", False, {None: 3}),
        ([[1, 3], [4, 2]], "TCYX", False, {0: 3, 1: 2}),
        ([1, 3], "ZYX", True, {None: 3}),
    ],
)
def test_stored_selection_gives_same_sources_in_predict_and_index(
    square_counts, axes, channels_are_pages, expected_counts
):
    write_channels("in/a.tif", square_counts, axes)
    model = create_model(source_channels=(1,), channels_are_pages=channels_are_pages)
    run_job(model, "in", OUT)
    assert run_job(model, "in", OUT, channels=[1])["already_done"] == 1
    coco = read_coco(OUT)
    assert [(image.get("page"), image["channels"]) for image in coco["images"]] == [
        (page, [1]) for page in expected_counts
    ]
    assert Counter(read_columns(OUT, "measurements.csv", "page", "segmented_channels")) == {
        (str(page or 0), "1"): count for page, count in expected_counts.items()
    }

    add_images(model, "from images")
    add_to_index("from predictions", OUT)
    polygons = np.reshape([row["segmentation"] for row in coco["annotations"]], (-1, 64, 2))
    for index_path in ("from images", "from predictions"):
        shapes = read_shapes(index_path)
        np.testing.assert_allclose([shape.polygon for shape in shapes], polygons, atol=1e-3)
        assert Counter(shape.source for shape in shapes) == {
            f"in/a.tif{'' if page is None else [page]}[channels 1]": count
            for page, count in expected_counts.items()
        }
    for report in add_to_index("from images", OUT), add_images(model, "from predictions"):
        assert (report["sources_unchanged"], report["shapes_added"]) == (len(expected_counts), 0)


def test_two_stains_fail_alone_with_one_channel_model():
    write_channels("in/a.tif", [1, 3])
    write_channels("in/b.tif", [0, 2])
    report, index_report = run_job(create_model(), "in", OUT), add_images(create_model())
    for failures in report["failed"], index_report["failed"]:
        [(name, reason)] = failures.items()
        assert Path(name).name == "a.tif" and "[0, 1] show different stains" in reason
    assert [Path(row["source"]).name for row in read_measurements(OUT)] == ["b.tif"] * 2
    assert [shape.source for shape in read_shapes()] == ["in/b.tif"] * 2


def test_csv_states_channel_that_model_selected_without_doubling_its_rows():
    write_channels("in/a.tif", [0, 2])
    for channels in None, [1], None:
        run_job(create_model(), "in", OUT, channels=channels)
        assert read_columns(OUT, "images.csv", "segmented_channels", "count") == [("1", "2")]
        assert read_columns(OUT, "measurements.csv", "segmented_channels") == [("1",)] * 2
        assert len(read_coco(OUT)["annotations"]) == 2


def test_channel_selection_applies_to_video():
    frames = np.zeros((3, 64, 96, 3), np.uint8)
    frames[:, 16:48, :32, 0] = frames[:, 16:48, 64:, 1] = 250
    write_video(Path("a.mp4"), frames, 10)
    model = create_model()
    model.background_level = 128
    for channel, center_x in (0, 16), (1, 80):
        run_job(model, "a.mp4", OUT, ["csv"], channels=[channel])
        rows = read_measurements(OUT, f"videos/a_channel{channel}.csv")
        assert [row["segmented_channels"] for row in rows] == [str(channel)] * 3
        assert [float(row["centroid_x"]) for row in rows] == pytest.approx([center_x] * 3, abs=1)


def test_index_refuses_non_square_pixels_without_pixel_size():
    for name, resolution in ("a", (2, 4)), ("b", (2, 2)):
        options = {"imagej": True, "resolution": resolution, "metadata": {"unit": "um"}}
        tifffile.imwrite(f"in/{name}.tif", draw_squares(1), **options)
    model = create_model()
    assert "not square" in add_images(model)["failed"]["in/a.tif"]
    with ShapeIndex("ix") as index, pytest.raises(ImageError, match="not square"):
        index.add(model.segment("in/a.tif"))
    assert [shape.source for shape in read_shapes()] == ["in/b.tif"]
    assert not add_images(model, pixel_size=3)["failed"]
    assert not add_images(model, overwrite=True)["failed"]
    assert [shape.pixel_size for shape in read_shapes()] == [3, 3]
    run_job(model, "in", OUT, pixel_size=3)
    assert add_to_index("from predictions", OUT)["shapes"] == 2
