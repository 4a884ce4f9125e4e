"""The in-process SavedModel runtime, compared with Keras."""

import logging

import pytest
import tensorflow as tf
from tensorflow.python.util import deprecation

import keras_ese as ese
from keras_ese.errors import ImageError


@pytest.fixture(scope="module")
def predictor(export_directory):
    return ese.load(export_directory)


def test_segment_matches_keras(
    trained_model, predictor, rgb_image, encode_image, assert_instances_close, tmp_path
):
    path = tmp_path / "a.jpg"
    path.write_bytes(encode_image(rgb_image, "JPEG"))
    for image in (path, encode_image(rgb_image), rgb_image, rgb_image[..., 0], rgb_image / 255):
        assert_instances_close(predictor.segment(image, 0.05), trained_model.segment(image, 0.05))
    assert_instances_close(predictor.segment([rgb_image])[0], trained_model.segment(rgb_image))
    assert predictor.segment(path).source == path


def test_segment_without_detections_returns_empty_polygons(
    trained_model, predictor, rgb_image, encode_image
):
    instances = predictor.segment(encode_image(rgb_image), min_score=1)
    assert instances.polygons.shape == (0, trained_model.codec.num_points, 2)


def test_segment_accepts_one_pixel_image(predictor, rgb_image, encode_image):
    assert predictor.segment(encode_image(rgb_image[:1, :1])).image_size == (1, 1)


def test_segment_truncated_file_raises_with_filename(predictor, rgb_image, encode_image, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(encode_image(rgb_image, "JPEG")[:-500])
    with pytest.raises(ImageError, match=r"cut\.jpg.*truncated"):
        predictor.segment(tmp_path / "cut.jpg")


def test_load_logs_no_deprecation_warning(stub_export_directory, monkeypatch, caplog):
    # TensorFlow logs each deprecation once per process, so its record of them is reset.
    monkeypatch.setattr(deprecation, "_PRINTED_WARNING", {})
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level(logging.WARNING, logger="tensorflow"):
        ese.load(stub_export_directory)
    assert "deprecated" not in caplog.text
