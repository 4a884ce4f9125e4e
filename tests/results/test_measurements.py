from dataclasses import replace

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import regionprops

from keras_ese.errors import ImageError
from keras_ese.results.measurements import MEASUREMENT_COLUMNS
from keras_ese.shapes.primitives import make_ellipse

RECTANGLE = [[10, 10], [30, 10], [30, 20], [10, 20]]
BORDER_RECTANGLE = [[20.25, 15], [80, 15], [80, 40], [20.25, 40]]


def test_measure_returns_csv_columns_in_order(make_instances):
    assert tuple(make_instances([RECTANGLE]).measure()) == MEASUREMENT_COLUMNS


def test_measure_rectangle_matches_analytic_values(make_instances, gradient_image):
    instances = make_instances([RECTANGLE, BORDER_RECTANGLE], image=gradient_image)
    table = instances.measure(pixel_size=0.5)
    expected = {
        "area": 50,
        "perimeter": 30,
        "centroid_x": 10,
        "centroid_y": 7.5,
        "solidity": 1,
        "major_axis": 20 / 3**0.5,
        "minor_axis": 10 / 3**0.5,
        "orientation": 0,
        "circularity": 2 * np.pi / 9,
        "mean_intensity": gradient_image[10:20, 10:30].mean(),
        "mean_blue": gradient_image[10:20, 10:30, 2].mean(),
    }
    assert {name: table[name][0] for name in expected} == pytest.approx(expected)
    assert table["touches_border"].tolist() == [False, True]


@given(st.floats(12, 28), st.floats(0.2, 0.8), st.floats(-1.5, 1.5), st.booleans())
def test_measure_ellipse_matches_analytic_values(make_instances, radius, ratio, angle, is_reversed):
    polygon = np.reshape(make_ellipse(40, 30, radius, ratio * radius, angle), (-1, 2))
    table = make_instances([polygon[::-1] if is_reversed else polygon]).measure()
    expected = {
        "major_axis": 2 * radius,
        "minor_axis": 2 * ratio * radius,
        "area": np.pi * ratio * radius**2,
        "centroid_x": 40,
        "centroid_y": 30,
    }
    assert {name: table[name][0] for name in expected} == pytest.approx(expected, rel=0.01)
    assert table["orientation"][0] == pytest.approx(np.degrees(angle), abs=0.01)
    assert np.isnan(table["mean_intensity"][0])


def test_measure_concave_polygon_matches_scikit_image(make_instances, gradient_image):
    instances = make_instances([[[5, 5], [70, 5], [70, 15], [20, 15], [20, 50], [5, 50]]])
    table = instances.measure(gradient_image[..., 0])
    (region,) = regionprops(instances.label_image(), gradient_image[..., 0])
    expected = {
        "area": region.area,
        "solidity": region.solidity,
        "mean_intensity": region.intensity_mean,
        "major_axis": region.axis_major_length,
        "minor_axis": region.axis_minor_length,
    }
    assert {name: table[name][0] for name in expected} == pytest.approx(expected, rel=0.01)


def test_measure_reads_calibration_and_all_channels_of_source(make_instances, tmp_path):
    planes = np.random.default_rng(0).integers(0, 2**16, (2, 4, 60, 80), np.uint16)
    path, metadata = tmp_path / "a.tif", {"axes": "TCYX", "unit": "um"}
    tifffile.imwrite(path, planes, imagej=True, resolution=(2, 2), metadata=metadata)
    instances = replace(make_instances([RECTANGLE]), source=path, page=1, channels=(2,))
    table = instances.measure()
    values = planes[1, :, 10:20, 10:30]
    expected = {
        "area": 50,
        "unit": "um",
        "page": 1,
        "mean_intensity": values[2].mean(),
        "mean_channel_3": values[3].mean(),
        "min_channel_0": values[0].min(),
        "max_channel_1": values[1].max(),
        "std_channel_2": values[2].std(),
        "integrated_channel_3": values[3].sum(),
    }
    assert {name: table[name][0] for name in expected} == pytest.approx(expected)
    assert instances.measure(pixel_size=2)["area"][0] == 800
    assert instances.measure(planes[0, 0])["area"][0] == 50


def test_measure_rejects_non_square_pixels_unless_overridden(make_instances, tmp_path):
    instances, path = make_instances([RECTANGLE]), tmp_path / "a.tif"
    pixels = np.zeros(instances.image_size, np.uint8)
    tifffile.imwrite(path, pixels, imagej=True, resolution=(2, 4), metadata={"unit": "um"})
    with pytest.raises(ImageError, match=r"a\.tif: .* not square"):
        instances.measure(path)
    assert instances.measure(path, pixel_size=2)["area"] == pytest.approx(4 * instances.areas)
