"""The OpenVINO and ONNX runtimes, compared with Keras."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial import KDTree

import keras_ese as ese
from keras_ese.errors import ConfigError, ModelError
from keras_ese.runtimes.openvino_stage import STATIC_SHAPE_MIN_CALLS


@pytest.fixture(scope="module", params=["openvino", "onnx"])
def version_directory(request, trained_model, tmp_path_factory):
    return trained_model.export(tmp_path_factory.mktemp("runtime"), request.param)


def test_segment_matches_keras_at_any_size_and_dtype(
    version_directory, trained_model, scenes, rgb_image
):
    predictor = ese.load(version_directory)
    images = (
        rgb_image,
        rgb_image[:77, :61],
        rgb_image.repeat(3, 0).repeat(3, 1),
        rgb_image[..., 0],
        rgb_image / 255,
    )
    for image in (*images, rgb_image * np.uint16(257)):
        actual, expected = predictor.segment(image, 0.1), trained_model.segment(image, 0.3)
        keys = [
            np.column_stack([instances.centers, 1000 * instances.labels])
            for instances in (actual, expected)
        ]
        nearest_indices = KDTree(keys[0]).query(keys[1])[1]
        assert len(expected) and actual[nearest_indices].names == expected.names
        # OpenVINO may run the network in bfloat16.
        assert np.median(np.abs(actual[nearest_indices].boxes - expected.boxes)) < 0.2
    assert predictor.segment(rgb_image, 1).polygons.shape == (0, trained_model.codec.num_points, 2)
    assert predictor.segment(rgb_image[:1, :1], 0.9).image_size == (1, 1)
    assert ese.evaluate(predictor, scenes)["mask_ap"] == pytest.approx(
        ese.evaluate(trained_model, scenes)["mask_ap"], abs=0.02
    )


def test_runtime_does_not_require_tensorflow(version_directory, rgb_image, tmp_path):
    np.save(tmp_path / "image.npy", rgb_image)
    script = f"""
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import keras_ese, numpy
assert len(keras_ese.load({str(version_directory)!r}).segment(numpy.load("image.npy")))
assert sys.modules.get("openvino_telemetry") is None
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_int8_export_is_smaller_and_equally_accurate(trained_model, scenes, tmp_path):
    version_directory = trained_model.export(tmp_path, "openvino", int8=scenes)
    assert (version_directory / "network_int8.bin").stat().st_size < (
        version_directory / "model.bin"
    ).stat().st_size / 2
    assert ese.evaluate(ese.load(version_directory), scenes)["mask_ap"] == pytest.approx(
        ese.evaluate(trained_model, scenes)["mask_ap"], abs=0.05
    )
    with pytest.raises(ConfigError, match="openvino format"):
        trained_model.export(tmp_path, int8=scenes)
    (version_directory / "model.xml").write_text("cut")
    with pytest.raises(ModelError, match=r"model\.xml cannot be loaded"):
        ese.load(version_directory)


def test_results_are_stable_over_repeated_calls(version_directory, rgb_image):
    predictor = ese.load(version_directory)
    first_result = predictor.segment(rgb_image, 0.3)
    polygons = first_result.polygons.copy()
    predictor.segment(rgb_image[::-1], 0.3)
    assert len(first_result) and np.array_equal(first_result.polygons, polygons)
    for _ in range(10 * STATIC_SHAPE_MIN_CALLS):
        np.testing.assert_allclose(predictor.segment(rgb_image, 0.3).polygons, polygons, atol=0.05)
