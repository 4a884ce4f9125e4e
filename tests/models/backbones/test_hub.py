"""keras-hub backbones, from local presets with random weights, so that nothing is downloaded."""

import keras
import keras_hub
import numpy as np
import pytest

import keras_ese as ese
from keras_ese.errors import ModelError
from keras_ese.models.backbones.builder import build_backbone

SCALE = [0.017, 0.018, 0.019]
OFFSET = [-2.1, -2.0, -1.8]


@pytest.fixture(params=["resnet", "mobilenet"])
def hub_model(request):
    """A backbone, its output at stride 16, and its image converter class."""
    if request.param == "mobilenet":
        backbone = request.getfixturevalue("mobilenet_backbone")
        output = backbone.get_layer("block_3_0").output
        return backbone, output, keras_hub.layers.MobileNetImageConverter
    backbone = keras_hub.models.ResNetBackbone(
        [64], [7], [64, 8, 16, 16], [1] * 4, [1, 2, 2, 2], "basic_block"
    )
    return backbone, backbone.pyramid_outputs["P4"], keras_hub.layers.ResNetImageConverter


@pytest.fixture
def preset_directory(hub_model, tmp_path):
    """`hub_model`, with randomized normalization weights, saved as a preset."""
    backbone, _, converter_class = hub_model
    rng = np.random.default_rng(0)
    for weight in backbone.weights:
        if weight.ndim == 1:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    backbone.save_to_preset(tmp_path)
    converter_class(scale=SCALE, offset=OFFSET).save_to_preset(tmp_path)
    return str(tmp_path)


def test_hub_backbone_preserves_features_and_input_normalization(hub_model, preset_directory):
    backbone, output, _ = hub_model
    images = keras.Input((None, None, 3))
    pixels = np.float32(np.random.default_rng(0).random((1, 64, 96, 3)))
    pyramid = keras.Model(images, build_backbone(preset_directory, images, 16))(pixels)
    widths = {stride: feature_map.shape[2] for stride, feature_map in pyramid.items()}
    assert widths == {2: 48, 4: 24, 8: 12, 16: 6}
    expected = keras.Model(backbone.input, output)(np.float32(255 * pixels * SCALE + OFFSET))
    np.testing.assert_allclose(pyramid[16], expected, rtol=1e-3, atol=1e-3)


def test_hub_backbone_with_five_channels_preserves_response_to_gray(hub_model, preset_directory):
    backbone, output, _ = hub_model
    images = keras.Input((None, None, 5))
    gray = np.float32(np.random.default_rng(0).random((1, 32, 32, 1)))
    actual = keras.Model(images, build_backbone(preset_directory, images, 16))(gray.repeat(5, 3))
    expected = keras.Model(backbone.input, output)(
        np.float32(255 * gray.repeat(3, 3) * SCALE + OFFSET)
    )
    np.testing.assert_allclose(actual[16], expected, rtol=1e-3, atol=1e-3)


def test_hub_backbone_after_reload_trains_at_reduced_rate(preset_directory, scenes, tmp_path):
    model = ese.Segmenter.for_dataset(scenes, backbone=preset_directory, long_side=64, strides=(8,))
    assert "keras_hub" not in str(model.get_config()["network"])
    batches = model.batches(scenes, batch_size=2, steps_per_epoch=2)
    model.save(tmp_path / "model.keras")
    model = ese.load(tmp_path / "model.keras")
    weights = [
        model.network.get_layer(name).trainable_weights[0] for name in ("pretrained", "head0_8")
    ]
    initial_values = [weight.numpy() for weight in weights]
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()
    backbone_update, head_update = (
        np.abs(weight - initial_value).max()
        for weight, initial_value in zip(weights, initial_values, strict=True)
    )
    assert 0 < backbone_update < 0.2 * head_update


def test_hub_backbone_from_invalid_preset_directory_raises_model_error(scenes, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="cannot be loaded"):
        ese.Segmenter.for_dataset(scenes, backbone=str(tmp_path))
