"""The graph's preprocessing, compared with the NumPy implementation."""

import numpy as np
import pytest
import tensorflow as tf

from keras_ese.inference.model_info import InputScaling
from keras_ese.inference.predictor import AUTO_LEVELS
from keras_ese.layers.preprocessing import measure_levels, preprocess_image


@pytest.mark.parametrize("intensity", ["fixed", "stretch", "robust"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("shape", "max_value"), [((301, 77, 3), 255), ((1, 1, 1), 1), ((9, 500, 1), 4000)]
)
def test_measure_levels_matches_numpy(intensity, channels, shape, max_value):
    scaling = InputScaling(channels=channels, intensity=intensity)
    pixels = np.random.default_rng(0).uniform(0, max_value, shape).astype(np.float32)
    np.testing.assert_allclose(
        measure_levels(pixels, scaling), scaling.measure_levels(pixels), rtol=1e-5
    )


def test_preprocess_image_at_any_bit_depth_gives_same_output(scenes):
    image = scenes[0].image()
    expected, *outputs = (
        preprocess_image(tf.constant(pixels), AUTO_LEVELS, InputScaling(), 32)[0]
        for pixels in (image, np.float32(image), np.float32(image / 255), image * np.uint16(257))
    )
    np.testing.assert_allclose(outputs, [expected] * 3, atol=1e-6)


def draw_blobs():
    """Return a float32 image of blurred blobs of intensity 60 on a noisy background of 20."""
    distances = np.hypot(*(np.indices((160, 200)) % 40 - 19.5))
    blobs = 20 + 40 * ((12 - distances) / 4).clip(0, 1)
    return np.float32(blobs + np.random.default_rng(0).normal(0, 1, blobs.shape))[..., None]


@pytest.mark.parametrize("size_options", [{}, {"scale": 2.0}, {"long_side": 128}])
@pytest.mark.parametrize("channels", [1, 3])
def test_robust_levels_ignore_artifacts_and_match_numpy(size_options, channels):
    scaling = InputScaling(channels=channels, intensity="robust", **size_options)
    image = draw_blobs()
    with_bar, with_dust = image.copy(), image.copy()
    with_bar[:8, :100] = 255
    with_dust[34:46, 34:46] *= 40
    variants = [with_bar, with_dust, np.pad(image, [(0, 90), (0, 0), (0, 0)])]
    for pixels in variants:
        np.testing.assert_allclose(
            scaling.measure_levels(pixels), scaling.measure_levels(image), rtol=0.05
        )
    for pixels in (*variants, 255 - image, (image / 20).round(), image.clip(30) - 30, 0 * image):
        np.testing.assert_allclose(
            measure_levels(pixels, scaling), scaling.measure_levels(pixels), rtol=1e-4
        )


def test_preprocess_image_erases_scale_bar_and_keeps_saturated_object():
    scaling, levels = InputScaling(channels=1, intensity="robust"), np.float32([20, 70])
    with_bar, with_object = draw_blobs(), draw_blobs()
    with_bar[:6, 50:150] = 255
    with_object[:40, :40] = ((with_object[:40, :40] - 20) * 8 + 20).clip(0, 255)
    erased, kept = (
        preprocess_image(tf.constant(pixels), levels, scaling, 8)[0][0, ..., 0].numpy()
        for pixels in (with_bar, with_object)
    )
    assert erased[:6, 50:150].max() < 0.2
    assert kept[20, 20] == 4
