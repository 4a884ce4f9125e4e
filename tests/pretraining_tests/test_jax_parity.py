"""The JAX implementation computes what the keras-ese model computes."""

import json

import numpy as np
import pytest

import keras_ese as ese
from keras_ese.inference.model_info import ModelInfo
from keras_ese.shapes.geometry import Polygons

pytest.importorskip("jax")

from pretraining import geometry, models
from pretraining.network import apply_network


@pytest.mark.parametrize("shift", [(0, 0), (-30, 0), (35, 35)])
def test_clip_and_signature_match_codec(shift):
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    radii = 30 + 8 * np.cos(3 * angles + 1)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1) + 50 + shift
    clipped, _ = Polygons.from_arrays([points]).clip(100, 100)
    centers, scales, shapes = ese.Codec.fit([points], num_points=64).compute_signatures(clipped)
    jax_clipped = geometry.clip_polygon(geometry.jnp.asarray(points), 100)
    actual = geometry.compute_signature(jax_clipped, 64)
    np.testing.assert_allclose(actual, centers[0] + scales[0] * shapes[0], atol=1.5)


def test_network_matches_keras_model_in_training_mode(scenes, tmp_path):
    info = ModelInfo(scenes.class_names, scenes.category_ids, ese.Codec.fit(scenes))
    models.write_student("yolo_v8_slim", info, tmp_path)
    model = models.load_student("yolo_v8_slim", info, tmp_path / "yolo_v8_slim.npz")
    weights = {name: variable.numpy() for name, variable in models.get_variables(model).items()}
    images = np.float32([sample.image() for sample in scenes]) / 255
    config = json.loads((tmp_path / "yolo_v8_slim.json").read_text())
    actual, _ = apply_network(config, weights, weights, geometry.jnp.asarray(images))
    expected = model(images, training=True)
    for layer_name, output_name in (("head0_32", "features_32"), ("output_field", "field_4")):
        np.testing.assert_allclose(actual[layer_name], expected[output_name], atol=2e-3)
