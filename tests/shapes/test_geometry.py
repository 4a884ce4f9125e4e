import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_ese.errors import ShapeError
from keras_ese.shapes.geometry import Polygons


def make_square(x, y, size):
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size + (x, y)


def test_polygon_measurements_match_analytic_values():
    polygons = Polygons.from_arrays([make_square(1, 2, 4)[::-1], [[0, 0], [3, 0], [0, 4]]])
    assert polygons.compute_signed_areas().tolist() == [-16, 6]
    assert polygons.orient_clockwise().compute_signed_areas().tolist() == [16, 6]
    assert polygons.compute_perimeters().tolist() == [16, 12]
    assert polygons.compute_boxes().tolist() == [[1, 2, 5, 6], [0, 0, 3, 4]]
    np.testing.assert_allclose(polygons.compute_centroids(), [[3, 4], [1, 4 / 3]])


def test_resample_with_repeated_points_spaces_samples_evenly():
    polygons = Polygons.from_arrays([make_square(9, 9, 1), make_square(0, 0, 2).repeat(2, axis=0)])
    points = polygons.resample(8)[1]
    assert points.tolist() == [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2], [1, 2], [0, 2], [0, 1]]


@given(st.lists(st.tuples(*[st.integers(-12, 12)] * 2, st.integers(1, 20)), min_size=1, max_size=5))
def test_clip_preserves_area_inside_image(squares):
    clipped, kept_indices = Polygons.from_arrays([make_square(*square) for square in squares]).clip(
        10, 7
    )
    areas = np.zeros(len(squares))
    areas[kept_indices] = clipped.compute_areas()
    expected_areas = [
        max(0, min(x + size, 10) - max(x, 0)) * max(0, min(y + size, 7) - max(y, 0))
        for x, y, size in squares
    ]
    np.testing.assert_allclose(areas, expected_areas, atol=1e-9)


@pytest.mark.parametrize("invalid_polygon", [[[0, 0], [1, 1]], [[0, 0], [1, np.nan], [2, 0]]])
def test_from_arrays_invalid_polygon_error_names_index(invalid_polygon):
    with pytest.raises(ShapeError, match="Polygon 1 "):
        Polygons.from_arrays([make_square(0, 0, 1), invalid_polygon])
