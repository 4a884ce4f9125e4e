"""Training, inference and serialization of `Segmenter`."""

import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest

import keras_ese as ese
from keras_ese.errors import ConfigError, ImageError, ModelError
from keras_ese.results.instances import COLUMN_NAMES
from keras_ese.shapes.masks import decode_rles
from keras_ese.training.options import ModelOptions, ResolvedModelOptions

SMALL_MODEL_OPTIONS = {"long_side": 96, "strides": (4,), "width": 32}


def draw_rectangle(height, width, box):
    image = np.full((height, width, 3), 40, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = (220, 160, 120)
    return image


def test_fit_with_eigen_codec_reaches_minimum_ap_and_accuracy(trained_model, scenes):
    metrics = ese.evaluate(trained_model, scenes)
    assert metrics["mask_ap"] > 0.6
    assert trained_model.history.history["val_mask_ap"][-1] > 0.6
    assert metrics["accuracy_pooled"]["0.5"] > 0.8


@pytest.fixture(scope="module")
def chebyshev_model(trained_model, scenes):
    """A model with ESE-Seg's codec and no refinement, fine-tuned on a new class."""
    dataset = ese.draw_scenes(60, size=96)
    train = ese.Dataset.from_arrays(*zip(*map(convert_to_single_class, dataset), strict=True))
    val = ese.Dataset.from_arrays(*zip(*map(convert_to_single_class, scenes), strict=True))
    codec = ese.Codec.fit(train, basis="chebyshev", num_coefficients=20)
    model = ese.Segmenter.for_dataset(
        train, codec, start_from=trained_model, snap_steps=0, **SMALL_MODEL_OPTIONS
    )
    model.fit(
        model.batches(train, crop_size=96),
        epochs=3,
        validation_data=model.batches(val, augment=False),
        callbacks=[
            keras.callbacks.EarlyStopping("val_mask_ap", mode="max", patience=9),
            ese.MaskAP(val),
        ],
        verbose=0,
    )
    return model


def convert_to_single_class(sample):
    """Return the sample's image and a label image, which discards the classes."""
    masks = decode_rles(sample.rles())
    return sample.image(), np.tensordot(np.arange(1, len(masks) + 1), masks, 1)


def test_fit_with_chebyshev_codec_reaches_minimum_ap(chebyshev_model):
    history = chebyshev_model.history.history
    assert history["val_mask_ap50"][-1] > 0.9
    assert history["val_mask_ap"][-1] > 0.45
    assert history["val_loss"][-1] < history["val_loss"][0]


def test_coefficients_without_refinement_decode_to_polygons(chebyshev_model):
    instances = chebyshev_model.segment(
        draw_rectangle(131, 317, (100, 30, 170, 90)), min_score=0.05
    )
    assert len(instances)
    decoded = instances.codec.decode(instances.centers, instances.scales, instances.coefficients)
    np.testing.assert_allclose(decoded, instances.polygons, atol=0.01)


def test_coefficients_with_refinement_are_projection_of_polygons(trained_model, scenes):
    instances = trained_model.segment(scenes[0].image())
    shapes = (instances.polygons - instances.centers[:, None]) / instances.scales[
        :, None
    ] - instances.codec.mean
    basis = instances.codec.basis.reshape(instances.codec.num_coefficients, -1)
    least_squares_coefficients = np.linalg.lstsq(basis.T, shapes.reshape(len(instances), -1).T)[0].T
    np.testing.assert_allclose(instances.coefficients, least_squares_coefficients, atol=1e-3)


@pytest.mark.parametrize("size", [(131, 317), (287, 153)])
def test_segment_resized_and_padded_image_gives_unbiased_boxes(trained_model, size):
    corners = np.random.default_rng(0).integers(12, np.flip(size) - 70, (40, 2))
    boxes = np.hstack([corners, corners + 58])
    results = [trained_model.segment(draw_rectangle(*size, box))[0] for box in boxes]
    errors = np.array([instances.boxes[0] for instances in results]) - boxes
    # One network pixel is 3 image pixels, so a half-pixel offset would be an error of 1.5.
    np.testing.assert_allclose((errors[:, :2] + errors[:, 2:]).mean(axis=0) / 2, 0, atol=0.8)
    assert np.median(np.abs(errors)) < 2.5


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 500), (80, 80, 3)])
def test_segment_blank_image_returns_empty_instances(trained_model, shape):
    instances = trained_model.segment(np.full(shape, 40, np.uint8))
    assert instances.polygons.shape == (0, trained_model.codec.num_points, 2)
    assert instances.masks().shape == (0, *shape[:2])
    assert len(instances.filter(classes="leaf")) == 0
    assert instances.plot().size[0] >= shape[1]


@pytest.fixture
def truncated_jpeg_path(tmp_path):
    path = tmp_path / "truncated.jpg"
    path.write_bytes(b"\xff\xd8\xff\xe0 and no more")
    return path


def test_segment_truncated_image_raises_image_error(trained_model, truncated_jpeg_path):
    with pytest.raises(ImageError, match=r"truncated\.jpg"):
        trained_model.segment([draw_rectangle(9, 9, (1, 1, 2, 2)), truncated_jpeg_path])


def test_segment_with_min_score_above_1_raises_config_error(trained_model):
    with pytest.raises(ConfigError, match="from 0 to 1"):
        trained_model.segment(draw_rectangle(9, 9, (1, 1, 2, 2)), min_score=50)


def test_load_non_model_file_raises_model_error(truncated_jpeg_path):
    with pytest.raises(ModelError, match=r"truncated\.jpg"):
        ese.load(truncated_jpeg_path)


def test_segment_returns_sorted_instances_that_filter_and_plot(trained_model, scenes):
    image = scenes[0].image()
    instances = trained_model.segment(image, min_score=0.02)
    assert (np.diff(instances.scores) <= 0).all()
    # The rounding of a oneDNN matrix product depends on its number of rows.
    np.testing.assert_allclose(
        instances.filter(min_score=0.3).polygons,
        trained_model.segment(image, 0.3).polygons,
        atol=1e-4,
    )
    name = instances.names[0]
    assert instances.filter(classes=name).names == [name] * instances.names.count(name)
    np.testing.assert_allclose(instances[0].masks().sum(), instances.areas[0], rtol=0.05)
    assert not np.array_equal(instances.plot(), instances[:0].plot())


def test_predict_matches_segment(trained_model, scenes):
    images = np.stack([sample.image() for sample in scenes[:5]])
    images[2] = 40
    batch = trained_model.predict(images, batch_size=2, verbose=0)
    for index, instances in enumerate(trained_model.segment(images)):
        assert batch["num_detections"][index] == len(instances)
        for name in COLUMN_NAMES:
            np.testing.assert_allclose(
                batch[name][index, : len(instances)], getattr(instances, name), atol=1e-3
            )


@pytest.fixture(scope="module")
def background_training(trained_model, scenes):
    """A model, batches without instances, and the losses of two epochs on those batches."""
    model = ese.Segmenter.for_dataset(scenes, start_from=trained_model, **SMALL_MODEL_OPTIONS)
    noise = np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)
    dataset = ese.Dataset.from_arrays([noise], [np.zeros((96, 96), int)])
    batches = model.batches(dataset, steps_per_epoch=8)
    return model, batches, model.fit(batches, epochs=2, verbose=0).history["loss"]


def test_fit_on_background_only_reduces_loss(background_training):
    model, _, losses = background_training
    assert losses[1] < losses[0]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_fit_with_nan_loss_raises_model_error(background_training, request):
    model, batches, _ = background_training
    weights = model.get_weights()
    request.addfinalizer(lambda: model.set_weights(weights))
    model.detector.classes.bias.assign([np.nan] * 3)
    with pytest.raises(ModelError, match="The loss became nan at step 1"):
        model.fit(batches, verbose=0)


def test_resolved_options_serialize_like_model_options(trained_model):
    assert isinstance(trained_model.options, ResolvedModelOptions)
    config = trained_model.get_config()["options"]
    assert json.dumps(ModelOptions.from_dict(config).model_dump(mode="json")) == json.dumps(config)
    assert ResolvedModelOptions.from_dict(config) == trained_model.options


def test_saved_model_loads_in_new_process_without_keras_cv(trained_model, scenes, tmp_path):
    trained_model.save(tmp_path / "model.keras")
    np.save(tmp_path / "image.npy", scenes[0].image())
    script = """
import sys
import numpy as np
import keras_ese as ese
assert "tensorflow" not in sys.modules
sys.modules["keras_cv"] = None
from keras_ese import Segmenter
import keras
model = keras.saving.load_model("model.keras", safe_mode=True)
assert int(model.optimizer.iterations) > 0
assert ese.load("model.keras").info == model.info
np.save("polygons.npy", model.segment(np.load("image.npy")).polygons)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = trained_model.segment(scenes[0].image()).polygons
    np.testing.assert_allclose(np.load(tmp_path / "polygons.npy"), expected, atol=1e-3)


def test_load_newer_format_raises_model_error(trained_model, tmp_path):
    trained_model.save(tmp_path / "current.keras")
    with (
        zipfile.ZipFile(tmp_path / "current.keras") as source,
        zipfile.ZipFile(tmp_path / "newer.keras", "w") as destination,
    ):
        config = json.loads(source.read("config.json"))
        config["config"]["format_version"] += 1
        for name in source.namelist():
            destination.writestr(
                name, json.dumps(config) if name == "config.json" else source.read(name)
            )
    with pytest.raises(ModelError, match="Upgrade keras-ese"):
        ese.load(tmp_path / "newer.keras")


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_fit_with_mixed_precision_saves_float32_model(policy, scenes, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    try:
        options = {"long_side": 32, "strides": (4,), "width": 16, "backbone": "darknet_slim"}
        model = ese.Segmenter.for_dataset(scenes, **options)
        batches = model.batches(scenes, batch_size=2, steps_per_epoch=15)
        losses = model.fit(batches, epochs=3, verbose=0).history["loss"]
        model.save(tmp_path / "model.keras")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert losses[-1] < losses[0]
    polygons = model.segment(scenes[0].image(), 0).polygons
    reloaded_polygons = ese.load(tmp_path / "model.keras").segment(scenes[0].image(), 0).polygons
    assert polygons.dtype == np.float32
    np.testing.assert_allclose(polygons, reloaded_polygons, atol=1e-3)
