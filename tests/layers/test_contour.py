"""The graph's codec ops, compared with the NumPy codec."""

import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.layers.contour import decode_outlines, project_outlines


@pytest.mark.parametrize("signature", ["outline", "radial", "box_radial"])
@pytest.mark.parametrize("basis", ["eigen", "chebyshev"])
def test_decode_and_project_outlines_match_numpy_codec(scenes, signature, basis):
    codec = ese.Codec.fit(scenes, basis, 20, signature=signature)
    encoded = codec.encode([40 * outline for outline in scenes.outlines()])
    outlines = decode_outlines(codec, *map(tf.constant, encoded))
    np.testing.assert_allclose(np.swapaxes(outlines, 1, 2), codec.decode(*encoded), atol=0.01)
    coefficients = project_outlines(codec, outlines, encoded.centers, encoded.scales)
    np.testing.assert_allclose(coefficients, encoded.coefficients, atol=1e-4)
