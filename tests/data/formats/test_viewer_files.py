"""The GeoJSON and ImageJ readers return the objects that `predict` wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import roifile
import tifffile

from keras_ese.data import Dataset
from keras_ese.errors import DataError
from keras_ese.shapes.masks import decode_rles
from tests.prediction_helpers import BlobPredictor, draw_squares, run_job

pytestmark = pytest.mark.parametrize("format", ["geojson", "imagej"])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def predict_labels(format, **options):
    """Predict the images in `data`, copy the label files beside them, and return those."""
    run_job(BlobPredictor(), "data", Path("out"), [format], **options)
    return [Path(shutil.copy(path, "data")) for path in sorted(Path("out", format).glob("[!.]*"))]


def write_planes(axes, shape):
    """Write `data/a.tif`, whose plane `n` has `n + 1` squares."""
    planes = np.stack([draw_squares(count + 1) for count in range(np.prod(shape))])
    options = {"imagej": True, "metadata": {"axes": axes}} if axes else {}
    tifffile.imwrite(
        "data/a.tif", planes.reshape(*shape, 60, 80), photometric="minisblack", **options
    )


def merge_label_files(paths):
    """Replace the files of single pages by one for the whole stack, as a viewer saves it."""
    target = paths[0].with_stem("a")
    if target.suffix == ".zip":
        rois = [roi for path in paths for roi in roifile.roiread(path)]
        roifile.roiwrite(target, rois, name=[str(row) for row in range(len(rois))])
    else:
        features = [item for path in paths for item in json.loads(path.read_bytes())["features"]]
        for geometry in (feature["geometry"] for feature in features):
            if geometry["plane"]["z"] == geometry["plane"]["t"] == 0:
                del geometry["plane"]  # QuPath omits the first plane.
        target.write_text(json.dumps(features))
    for path in paths:
        path.unlink()


def assert_labels_cover_squares(sample):
    is_labeled, is_bright = decode_rles(sample.rles()).any(axis=0), sample.image()[..., 0] > 0
    assert (is_labeled & is_bright).sum() > 0.9 * (is_labeled | is_bright).sum()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_of_oriented_image_cover_its_objects(format, orientation):
    tifffile.imwrite("data/a.tif", draw_squares(2), extratags=[(274, "H", 1, orientation)])
    predict_labels(format)
    [sample] = Dataset.load("data")
    assert_labels_cover_squares(sample)


@pytest.mark.parametrize(
    ("axes", "shape", "channels"),
    [("", (3,), None), ("ZYX", (3,), None), ("TZYX", (2, 2), None), ("TCYX", (2, 2), [1])],
)
def test_labels_of_stack_are_on_their_pages(format, axes, shape, channels):
    write_planes(axes, shape)
    paths = predict_labels(format, channels=channels)
    dataset = Dataset.load("data", channels=channels)
    assert [sample.page for sample in dataset] == list(range(len(paths)))
    assert [sample.page for sample in Dataset.load("data", page=1)] == [1]
    merge_label_files(paths)
    for page, page_sample in enumerate(dataset):
        [sample] = Dataset.load("data", page=page, channels=channels)
        assert len(sample.labels) == len(page_sample.labels)
        assert_labels_cover_squares(page_sample)
        assert_labels_cover_squares(sample)


def test_labels_on_several_planes_require_page(format):
    write_planes("TZYX", (2, 2))
    merge_label_files(predict_labels(format))
    with pytest.raises(DataError, match=r"several planes.*--page"):
        Dataset.load("data")


def test_labels_of_two_channels_of_one_page_are_refused(format):
    write_planes("TCYX", (2, 2))
    for channel in range(2):
        predict_labels(format, page=1, channels=[channel])
    with pytest.raises(DataError, match=r"channel0.*channel1.* both label"):
        Dataset.load("data")


def test_page_in_name_of_image_selects_no_page(format):
    tifffile.imwrite("data/a_page0002.tif", draw_squares(2))
    predict_labels(format)
    [sample] = Dataset.load("data")
    assert sample.page is None and len(sample.labels) == 2
