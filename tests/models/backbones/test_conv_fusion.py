"""Convolution fusion, compared with the original KerasCV backbone."""

import keras
import numpy as np

from keras_ese.models.backbones.conv_fusion import fuse_conv_layers
from keras_ese.models.backbones.yolo import create_keras_cv_model


def test_fused_backbone_matches_keras_cv_outputs():
    original = create_keras_cv_model("yolo_v8_slim", 3, 32)
    rng = np.random.default_rng(0)
    for weight in original.weights:
        if weight.ndim == 1:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    fused = fuse_conv_layers(original)
    images = np.float32(rng.random((1, 64, 96, 3)))
    assert not any(isinstance(layer, keras.layers.BatchNormalization) for layer in fused.layers)
    for level, (actual, expected) in enumerate(zip(fused(images), original(images), strict=True)):
        assert actual.shape[1:3] == (32 >> level, 48 >> level)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
