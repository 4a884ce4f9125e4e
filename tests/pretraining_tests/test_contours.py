import numpy as np
import pytest

from keras_ese.shapes.geometry import Polygons
from pretraining.contours import MASK_SIZE, trace_outlines


def test_trace_outlines_joins_pieces_in_box_coordinates():
    mask = np.ones((1, MASK_SIZE, MASK_SIZE), bool)
    mask[:, :, MASK_SIZE // 4 : MASK_SIZE // 2] = False
    polygons = Polygons.from_arrays(trace_outlines(mask, np.float32([[10, 20, 50, 40]])))
    np.testing.assert_allclose(polygons.compute_boxes(), [[10, 20, 50, 40]], atol=1e-4)
    assert polygons.compute_areas()[0] == pytest.approx(0.75 * 40 * 20, rel=0.03)
