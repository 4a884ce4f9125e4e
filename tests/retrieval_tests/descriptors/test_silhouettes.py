"""Tests of the conversion of images to masks, and of masks to outlines."""

import numpy as np
import pytest
from PIL import Image

from keras_ese.errors import ShapeError
from keras_ese.shapes.geometry import Polygons
from retrieval import outline_of, read_silhouette


def test_outline_of_rectangle_keeps_corners():
    assert Polygons.from_arrays([outline_of(np.ones((1, 1), bool))]).compute_areas() == [1]
    assert sorted(outline_of(np.ones((3, 5), bool)).tolist()) == [[0, 0], [0, 3], [5, 0], [5, 3]]


def test_outline_of_disk_has_analytic_area_and_perimeter():
    y, x = np.mgrid[:50, :50]
    disk = Polygons.from_arrays([outline_of(np.hypot(x - 25, y - 25) < 20)])
    assert disk.compute_areas()[0] == pytest.approx(np.pi * 400, rel=0.02)
    assert disk.compute_perimeters()[0] == pytest.approx(np.pi * 40, rel=0.03)


def test_outline_of_empty_mask_raises_shape_error():
    with pytest.raises(ShapeError, match="empty"):
        outline_of(np.zeros((4, 4), bool))


def test_read_silhouette_with_common_encodings_returns_mask(tmp_path):
    y, x = np.mgrid[:60, :60]
    mask = np.hypot(x - 29.5, y - 29.5) < 32
    foreground = mask.astype(np.uint8)
    images = {
        "inverted.jpg": 255 - 255 * foreground,
        "binary.png": foreground,
        "uint16.png": foreground * np.uint16(40000),
        "alpha.png": np.dstack([0 * foreground] * 3 + [255 * foreground]),
    }
    for filename, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / filename)
        np.testing.assert_array_equal(read_silhouette(tmp_path / filename), mask, filename)


def test_read_silhouette_with_gradient_or_constant_image_raises_shape_error():
    y, x = np.mgrid[:60, :60]
    for pixels in (x + y, 0 * x):
        with pytest.raises(ShapeError, match="not a silhouette"):
            read_silhouette(pixels)
