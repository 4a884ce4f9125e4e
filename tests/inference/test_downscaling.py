import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.inference.downscaling import run_downscaled
from keras_ese.inference.model_info import InputScaling
from keras_ese.inference.predictor import AUTO_LEVELS
from keras_ese.layers.preprocessing import preprocess_image
from keras_ese.results.instances import COLUMN_NAMES


@pytest.mark.parametrize("seed", range(20))
def test_run_downscaled_input_matches_graph_preprocessing(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.permutation([rng.integers(65, 700), rng.choice([1, 2, 64, 333])])
    shape = (height, width, 3 if seed % 2 else 1)
    pixels = rng.integers(0, 256, shape).astype([np.uint8, np.uint16, np.float32][seed % 3])
    scaling, resized_images = InputScaling(long_side=64, channels=shape[2]), []

    def record_input(resized):
        resized_images.append(resized)
        return dict.fromkeys(("polygons", "centers", "scales"), 0) | {"boxes": 0}

    run_downscaled(record_input, pixels, 64)
    expected = preprocess_image(tf.constant(pixels), tf.constant([0.0, 255.0]), scaling, 1)[0][0]
    assert resized_images[0].shape == expected.shape
    np.testing.assert_allclose(resized_images[0] / 255, expected, atol=2e-4)


def test_segment_large_image_matches_inference_graph(trained_model, scenes):
    image = scenes[0].image()
    scaling = dataclasses.replace(trained_model.info.scaling, long_side=max(image.shape))
    info = dataclasses.replace(trained_model.info, scaling=scaling)
    model = ese.Segmenter(trained_model.network, info, trained_model.options)
    model.set_weights(trained_model.get_weights())
    large_image = image.repeat(5, 0).repeat(5, 1)[:-77, :-3]
    instances, expected = model.segment(large_image, 0.3), model.run(large_image, 0.3, AUTO_LEVELS)
    assert len(instances) and instances.image_size == large_image.shape[:2]
    for name in COLUMN_NAMES:
        np.testing.assert_allclose(
            getattr(instances, name), expected[name], atol=0.02, err_msg=name
        )
