"""The levels of `intensity="robust"`, with and without artifacts."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from keras_ese.inference.robust_levels import measure_robust_levels


def draw_blobs(contrast):
    """Return a uint8 image of 12 noisy blobs on a background of 10, above 60 empty rows."""
    distances = np.hypot(*(np.indices((111, 148)) % 37 - 18))
    blobs = np.pad(((12 - distances) / 5).clip(0, 1), [(0, 60), (0, 0)])
    noise = np.random.default_rng(0).normal(0, 1 + 3 * blobs)
    return np.uint8((10 + contrast * blobs + noise).clip(0, 255))


def assert_levels_equal(image, reference_image):
    actual, expected = (
        measure_robust_levels(it[..., None], 1, 1) for it in (image, reference_image)
    )
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.ptp(expected))


@pytest.mark.parametrize("contrast", [40, 70, 100, 200])
def test_levels_ignore_antialiased_text(contrast):
    canvas = Image.fromarray(draw_blobs(contrast))
    ImageDraw.Draw(canvas).text((5, 120), "t = 20 min\n100 um", 255, font_size=16)
    image = np.asarray(canvas)
    assert_levels_equal(image, draw_blobs(contrast))


def test_levels_ignore_scale_bar_that_is_not_the_maximum():
    image = draw_blobs(100)
    image[140:156, 20:120] = 230
    image[0, 0] = 255
    assert_levels_equal(image, draw_blobs(100))


def test_levels_of_saturated_objects_ignore_brighter_dust():
    reference_image = np.uint16(draw_blobs(400))
    image = reference_image.copy()
    image[140:150, 60:70] = np.random.default_rng(0).integers(2000, 2100, (10, 10))
    assert_levels_equal(image, reference_image)


def test_high_level_of_noise_free_objects_is_near_their_intensity():
    image = np.uint8(10 + 200 * (10.5 - np.hypot(*(np.indices((300, 300)) % 29.3 - 14))).clip(0, 1))
    assert measure_robust_levels(image[..., None], 1, 1) == pytest.approx([10, 250], rel=0.2)
