import numpy as np
import pytest

from keras_ese.evaluation.matching import Masks
from keras_ese.shapes.masks import rasterize_polygons


@pytest.fixture(scope="session")
def make_masks():
    """A factory of `Masks` in a 200 x 200 image, from `(x0, y0, x1, y1)` boxes."""

    def make_masks(boxes, labels=None, is_crowd=None, scores=None):
        corners = [[[x0, y0], [x1, y0], [x1, y1], [x0, y1]] for x0, y0, x1, y1 in boxes]
        count = len(boxes)
        return Masks(
            rasterize_polygons(np.array(corners, float), 200, 200),
            np.array(labels or [0] * count, int),
            np.array(is_crowd or [0] * count, bool),
            np.array(scores or [1] * count, float),
        )

    return make_masks
