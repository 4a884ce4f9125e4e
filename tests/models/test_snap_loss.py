"""The geometry of the contour refinement loss, on circles."""

import numpy as np
import tensorflow as tf

from keras_ese.models.snap_loss import compute_vectors_to_outlines, estimate_ious


def test_distances_and_iou_of_concentric_circles_match_analytic_values(make_circle_targets):
    inner, outer = make_circle_targets((50, 60, 18)), make_circle_targets((50, 60, 20))
    rotated_outlines = tf.roll(inner.outlines, 7, axis=2)
    vectors = compute_vectors_to_outlines(rotated_outlines, outer.outlines)
    np.testing.assert_allclose(tf.norm(vectors, axis=1), 2, atol=0.02)
    np.testing.assert_allclose(estimate_ious(rotated_outlines, outer), (18 / 20) ** 2, atol=0.015)
