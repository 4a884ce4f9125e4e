import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from keras_ese.shapes.primitives import make_ellipse


@given(st.floats(1, 2000))
def test_make_ellipse_circle_is_within_tolerance(radius):
    ring = shapely.linearrings(np.reshape(make_ellipse(5, 7, radius, radius), (-1, 2)))
    assert radius - 0.051 < ring.distance(shapely.Point(5, 7)) < radius
