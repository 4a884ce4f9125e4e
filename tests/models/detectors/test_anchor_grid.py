"""Box delta encoding."""

import numpy as np
import tensorflow as tf

from keras_ese.models.detectors.anchor_grid import decode_box_deltas, encode_box_deltas


def test_decode_box_deltas_inverts_encoding():
    boxes, anchors = tf.constant([[2.0, 3, 9, 30]]), tf.constant([[0.0, 0, 8, 8]])
    deltas = encode_box_deltas(boxes, anchors)
    np.testing.assert_allclose(decode_box_deltas(deltas, anchors), boxes, atol=1e-5)
