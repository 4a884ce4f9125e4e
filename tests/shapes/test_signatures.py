import numpy as np

from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.signatures import (
    compute_farthest_radii,
    compute_inner_centers,
    compute_ray_directions,
)


def test_radii_of_concave_polygon_use_farthest_intersection():
    concave_polygon = [[-1, -1], [5, -1], [5, 1], [4, 1], [4, -0.5], [1, -0.5], [1, 1], [-1, 1]]
    np.testing.assert_allclose(
        compute_farthest_radii(Polygons.from_arrays([concave_polygon]), 4), [[5, 1, 1, 1]]
    )


def test_inner_center_ignores_thin_protrusion():
    circle = 10 * compute_ray_directions(60)[1:] + (20, 30)
    circle_with_spike = np.vstack([circle, [[80, 29], [80, 31]]])
    np.testing.assert_allclose(
        compute_inner_centers(Polygons.from_arrays([circle_with_spike])), [[20, 30]], atol=1.5
    )
