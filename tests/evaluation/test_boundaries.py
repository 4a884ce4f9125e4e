import numpy as np

from keras_ese.evaluation.boundaries import compute_boundary_distances
from keras_ese.shapes.signatures import compute_ray_directions


def test_boundary_distances_of_concentric_circles_equal_radius_difference():
    unit_circle = compute_ray_directions(90)
    distances = compute_boundary_distances(10 * unit_circle[None], [[12 * unit_circle]])
    np.testing.assert_allclose(distances, 2, atol=0.02)
