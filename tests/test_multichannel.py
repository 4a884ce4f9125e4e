"""A model for several stains, from its batches to its exports."""

import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.errors import ModelError
from keras_ese.export.image_decoding import decode_image_file
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.inference.predictor import create_auto_levels
from keras_ese.layers.preprocessing import preprocess_image
from keras_ese.runtimes.signatures import Status
from keras_ese.training.auto_config import resolve_model_options
from keras_ese.training.options import ModelOptions
from tests.inference.test_channel_selection import NUCLEI, STAINS

GAINS = np.uint16([1, 200, 10, 3, 1])
IMAGE = np.dstack([STAINS[..., :3], STAINS[::-1, :, :2]]) * GAINS + np.uint16(100)
SELECTION = (4, 3, 2, 1, 0)
MODEL_OPTIONS = {"backbone": "darknet_tiny", "strides": (4,), "width": 16, "snap_steps": 0}


def make_dataset(image, channels=None):
    return ese.Dataset.from_arrays([image], [NUCLEI > 80], channels=channels)


@pytest.fixture(scope="module")
def dataset():
    return make_dataset(IMAGE, SELECTION)


@pytest.fixture(scope="module")
def codec(scenes):
    return ese.Codec.fit(scenes)


@pytest.fixture(scope="module")
def rgb_model(scenes, codec):
    return ese.Segmenter.for_dataset(scenes, codec, **MODEL_OPTIONS)


@pytest.fixture(scope="module")
def model(dataset, rgb_model):
    return ese.Segmenter.for_dataset(dataset, start_from=rgb_model, scale=0.5, **MODEL_OPTIONS)


@pytest.fixture(scope="module")
def two_stain_model(codec):
    options = MODEL_OPTIONS | {"scale": 0.5, "intensity": "stretch"}
    return ese.Segmenter.for_dataset(make_dataset(IMAGE, (2, 1)), codec, **options)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (STAINS[..., :2], (2, "robust", True)),
        (STAINS[..., :3], (3, "robust", True)),
        (IMAGE[..., :4], (4, "robust", True)),
        (np.dstack([NUCLEI] * 3), (1, "robust", False)),
    ],
)
def test_default_options_normalize_stains_separately(image, expected, codec):
    scaling = resolve_model_options(make_dataset(image), codec, ModelOptions())[1].scaling
    assert (scaling.channels, scaling.intensity, scaling.per_channel) == expected


@pytest.mark.parametrize("intensity", ["robust", "stretch"])
def test_each_channel_is_normalized_like_a_grayscale_image(intensity):
    scaling = InputScaling(channels=5, intensity=intensity, per_channel=True)
    gray_scaling = InputScaling(channels=1, intensity=intensity)

    def preprocess(pixels, scaling, levels=None):
        levels = create_auto_levels(scaling) if levels is None else levels
        return preprocess_image(tf.constant(pixels, tf.float32), levels, scaling, 32)[0]

    expected = np.concatenate([preprocess(IMAGE[..., [i]], gray_scaling) for i in range(5)], 3)
    for levels in (None, scaling.measure_levels(IMAGE)):
        np.testing.assert_allclose(preprocess(IMAGE, scaling, levels), expected, atol=1e-4)


def test_batches_have_selected_channels_on_one_scale(model):
    # The dataset has no selection, so that of the model applies.
    batches = model.batches(make_dataset(IMAGE), augment=False, crop_size=96, batch_size=1)
    images = next(iter(batches))[0].numpy()
    np.testing.assert_allclose(images.max(axis=(0, 1, 2)), 1, atol=0.3)
    areas = (images[0] > 0.4).sum(axis=(0, 1))
    assert areas[2] < areas[3] < areas[4] == pytest.approx(areas[1], rel=0.05)
    images, targets = next(iter(model.batches(make_dataset(IMAGE), paste=2, batch_size=2)))
    assert np.isfinite(model.compute_loss(images, targets, model(images)))


def test_start_from_rgb_model_preserves_response_to_gray_image(model, rgb_model):
    gray = np.random.default_rng(0).random((1, 32, 32, 1), np.float32)
    expected, actual = rgb_model(gray.repeat(3, 3)), model(gray.repeat(5, 3))
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-3 * np.abs(values).max())


def test_export_rejects_untrained_model_even_after_saving(rgb_model, dataset, tmp_path):
    model = ese.Segmenter.for_dataset(dataset, start_from=rgb_model, **MODEL_OPTIONS)
    model.save(tmp_path / "model.keras")
    loaded_model = ese.load(tmp_path / "model.keras")
    assert loaded_model.info == model.info and model.info.scaling.source_channels == SELECTION
    for untrained_model in (model, loaded_model):
        with pytest.raises(ModelError, match="never been trained"):
            untrained_model.export(tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("format", ["savedmodel", "openvino"])
def test_export_matches_keras_model(two_stain_model, format, export_untrained, tmp_path):
    model = two_stain_model
    exported_model = ese.load(export_untrained(model, tmp_path, format))
    expected, actual = (predictor.segment(IMAGE, 0) for predictor in (model, exported_model))
    assert actual.channels == expected.channels == (2, 1)
    np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], rtol=0.02)
    if format == "openvino":
        pixels, scaling = IMAGE[..., 1:3].astype(np.float32), model.info.scaling
        levels = create_auto_levels(scaling)
        expected_input = preprocess_image(tf.constant(pixels), levels, scaling, 16)[0].numpy()
        actual_input = exported_model.preprocess(pixels, levels)
        np.testing.assert_allclose(actual_input.transpose(0, 2, 3, 1), expected_input, atol=1e-3)


def test_served_file_gets_stored_selection_or_wrong_channels_status(encode_image, codec):
    def decode(pixels, **scaling):
        info = ModelInfo(("a",), (1,), codec, InputScaling(**scaling))
        return decode_image_file(tf.constant(encode_image(pixels)), info)

    for pixels in (STAINS[..., :3], NUCLEI):
        status, selected = decode(pixels, channels=1, source_channels=(2,))
        assert status == Status.OK and np.array_equal(selected, NUCLEI[..., None])
    assert decode(STAINS[..., :3], channels=5)[0] == Status.WRONG_CHANNELS
