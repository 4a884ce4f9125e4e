import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.errors import ConfigError
from keras_ese.models.model_weights import OBJECTNESS_CLASS, PRETRAINED_PATHS, ModelWeights
from keras_ese.training.options import DEFAULT_BACKBONE

PHOTO_OPTIONS = {"long_side": 96, "strides": (8, 16, 32)}


@pytest.fixture(scope="module")
def stored():
    return ModelWeights.read_file(PRETRAINED_PATHS[DEFAULT_BACKBONE])


def list_copied_layers(model, stored):
    return {
        layer.name
        for layer in model.list_weighted_layers()
        if layer.name in stored.layers
        and np.array_equal(layer.get_weights()[0], stored.layers[layer.name][0])
    }


def test_default_model_starts_from_every_stored_layer(scenes, stored):
    model = ese.Segmenter.for_dataset(scenes, **PHOTO_OPTIONS)
    assert model.options.pretrained
    assert list_copied_layers(model, stored) == set(stored.layers) - {
        "output_classes",
        "output_shape",
    }
    kernel, bias = stored.layers["output_classes"]
    column = stored.info.class_names.index(OBJECTNESS_CLASS)
    np.testing.assert_allclose(model.detector.classes.kernel, kernel[:, [column] * 3])
    np.testing.assert_allclose(model.detector.classes.bias, bias[column] - np.log(3), rtol=1e-5)


def test_pretrained_false_copies_nothing(scenes, stored):
    model = ese.Segmenter.for_dataset(scenes, pretrained=False, **PHOTO_OPTIONS)
    assert not list_copied_layers(model, stored)
    assert all(layer.trainable for layer in model.list_weighted_layers())


def test_pretrained_true_without_weights_raises_config_error(scenes):
    with pytest.raises(ConfigError, match="'darknet_tiny' has no pretrained weights"):
        ese.Segmenter.for_dataset(scenes, backbone="darknet_tiny", pretrained=True)


def test_shape_head_predicts_same_outlines_in_another_codec(scenes):
    options = {"long_side": 96, "strides": (8,), "pretrained": False}
    source = ese.Segmenter.for_dataset(scenes, ese.Codec.fit(scenes, num_points=64), **options)
    rng = np.random.default_rng(0)
    for weight in source.detector.shape.weights:
        weight.assign(rng.normal(0, 0.05, weight.shape))
    # This basis is complete, so it represents every outline exactly.
    codec = ese.Codec.fit(scenes, "samples", 64, signature="outline")
    target = ese.Segmenter.for_dataset(scenes, codec, start_from=source, **options)
    maps = {"features_8": tf.constant(rng.normal(size=(1, 6, 6, 48)), tf.float32)}
    expected, actual = (
        model.detector.predict_candidates(maps, 0.0, None).decode_outlines(model.codec).numpy()
        for model in (source, target)
    )
    assert len(expected) > 0
    np.testing.assert_allclose(actual, expected[..., ::2], atol=0.01)
