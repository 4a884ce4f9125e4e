import numpy as np
import pytest

from keras_ese.errors import ConfigError
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.pieces import merge_pieces

UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])


@pytest.mark.parametrize(
    ("mode", "areas"), [("join", [25 + 9]), ("split", [9, 25]), ("largest", [25])]
)
def test_merge_pieces_each_mode_returns_expected_areas(mode, areas):
    merged = merge_pieces([3 * UNIT_SQUARE[::-1] + (10, 1), 5 * UNIT_SQUARE], mode)
    assert Polygons.from_arrays(merged).compute_areas().tolist() == areas


def test_merge_pieces_dilate_encloses_all_pieces():
    square = 10 * UNIT_SQUARE
    [outline] = merge_pieces([square, square + np.array([14, 0])], "dilate")
    np.testing.assert_allclose(Polygons.from_arrays([outline]).compute_areas(), 240, rtol=0.03)


def test_merge_pieces_unknown_mode_suggests_closest_name():
    with pytest.raises(ConfigError, match="Did you mean 'largest'"):
        merge_pieces([], "larges")
