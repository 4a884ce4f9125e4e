"""Fixtures for the tests of exports, runtimes, the client and the server.

Every test run loads this plugin, so TensorFlow is imported only inside the fixtures.
"""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import keras_ese as ese
from keras_ese.inference.model_info import ModelInfo
from keras_ese.results.instances import COLUMN_NAMES


@pytest.fixture(scope="session")
def export_directory(trained_model, tmp_path_factory):
    """The base directory of a SavedModel export, with `trained_model` as version 1."""
    return trained_model.export(tmp_path_factory.mktemp("serving") / "scenes").parent


@pytest.fixture(scope="session")
def export_untrained():
    """A function that exports a new Segmenter, after changing one kernel as training would."""

    def export_untrained(model, *args, **kwargs):
        kernel = model.detector.shape.kernel
        kernel.assign(kernel + 1e-3)
        return model.export(*args, **kwargs)

    return export_untrained


@pytest.fixture(scope="session")
def server_urls(export_directory):
    """The URLs of a local server for `export_directory`."""
    with ese.serve(export_directory, "scenes") as urls:
        yield urls


@pytest.fixture(scope="session")
def encode_image():
    """A function that encodes an array or a Pillow image as the bytes of an image file."""

    def encode_image(pixels, format="PNG", **options):
        file = io.BytesIO()
        image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
        image.save(file, format, **options)
        return file.getvalue()

    return encode_image


@pytest.fixture(scope="session")
def rgb_image(scenes):
    """A non-square image of shape `(81, 96, 3)` with several instances."""
    return max(scenes, key=lambda sample: len(sample.labels)).image()[:81]


@pytest.fixture(scope="session")
def assert_instances_close():
    """A function that asserts that two non-empty `Instances` are equal within 2e-3."""

    def assert_instances_close(actual, expected):
        assert len(actual) == len(expected) > 0
        assert actual.image_size == expected.image_size
        assert (actual.class_names, actual.codec) == (expected.class_names, expected.codec)
        for name in COLUMN_NAMES:
            assert getattr(actual, name).dtype == getattr(expected, name).dtype
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3)

    return assert_instances_close


@pytest.fixture(scope="session")
def stub_export_directory(tmp_path_factory):
    """The base directory of three versions of a stub model, which does not resize its input.

    The model detects one instance per positive pixel. Its polygon is the codec's mean shape, and
    its coefficients equal the pixel's value. Version 2 changes the codec and `min_score`, and
    version 3 also changes the class name.
    """
    from keras_ese.export.exporter import export_model

    directory = tmp_path_factory.mktemp("stub")
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    info_1 = ModelInfo(("dot",), (7,), ese.Codec(circle, np.zeros((2, 64, 2))), largest_object=8)
    info_2 = replace(info_1, codec=ese.Codec(2 * circle, np.zeros((3, 64, 2))), min_score=0.4)
    info_3 = replace(info_2, class_names=("spot",))
    for info in (info_1, info_2, info_3):
        export_model(_make_stub_inference_function(info.codec), info, directory)
    return directory


def _make_stub_inference_function(codec):
    import tensorflow as tf

    def detect_positive_pixels(pixels, min_score, levels):
        indices = tf.where((pixels[..., 0] > 0) & (min_score <= 0.5))
        centers = tf.cast(tf.gather(indices, [1, 0], axis=1), tf.float32) + 0.5
        values = tf.reshape(tf.gather_nd(pixels[..., 0], indices), (-1, 1))
        return {
            "polygons": centers[:, None] + codec.mean,
            "boxes": tf.concat([centers - 1, centers + 1], axis=1),
            "scores": tf.fill(tf.shape(indices)[:1], 0.5),
            "labels": tf.zeros(tf.shape(indices)[:1], tf.int32),
            "centers": centers,
            "scales": tf.ones_like(centers),
            "coefficients": tf.tile(values, [1, codec.num_coefficients]),
        }

    return detect_positive_pixels


@pytest.fixture(scope="session")
def publish_version():
    """A function that copies a version into a base directory atomically, as an export does."""

    def publish_version(version_directory, base_directory, version_number):
        temporary_path = shutil.copytree(version_directory, base_directory / "temporary")
        return temporary_path.rename(base_directory / str(version_number))

    return publish_version
