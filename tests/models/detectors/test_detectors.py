"""End-to-end tests of the detectors from the papers."""

from pathlib import Path
from typing import get_args

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.errors import ConfigError
from keras_ese.models.backbones.darknet import DARKNET_CONFIGS
from keras_ese.models.detectors import DETECTORS
from keras_ese.pipelines.training_run.config import read_config
from keras_ese.training import schedule
from keras_ese.training.options import ModelOptions
from retrieval import ShapeIndex

PAPER_CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs" / "papers"


def create_model_from_config(config_name, dataset, monkeypatch, **overrides):
    monkeypatch.setenv("KERAS_ESE_DATA", ".")
    config = read_config(PAPER_CONFIG_DIRECTORY / f"{config_name}.yaml")
    codec = ese.Codec.fit(dataset, **dict(config.codec))
    keras.utils.set_random_seed(0)
    return ese.Segmenter.for_dataset(dataset, codec, **dict(config.model) | overrides)


@pytest.mark.parametrize("stem_width", [4, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "config_name", ["ese_seg_tiny", "ese_seg_retinanet", "ese_seg_faster_rcnn", "eigen_polarmask"]
)
def test_detector_overfits_exports_and_gives_indexable_shapes(
    config_name, stem_width, monkeypatch, tmp_path
):
    # Muon's step time grows with the cube of the width. The papers' backbone has a stem of 16.
    monkeypatch.setitem(DARKNET_CONFIGS, "darknet_tiny", (stem_width, None))
    dataset = ese.draw_scenes(2, size=64, seed=3)
    model = create_model_from_config(
        f"{config_name}_nuclei", dataset, monkeypatch, long_side=64, backbone="darknet_tiny"
    )
    batches = model.batches(dataset, augment=False, batch_size=4, crop_size=64, steps_per_epoch=200)
    model.fit(batches, verbose=0)
    model.save(tmp_path / "model.keras")
    exported_model = ese.load(ese.load(tmp_path / "model.keras").export(tmp_path / "export"))
    assert ese.evaluate(exported_model, dataset)["mask_ap50"] > 0.8

    instances = exported_model.segment(dataset[0].image(), min_score=0.2)
    decoded = instances.codec.decode(instances.centers, instances.scales, instances.coefficients)
    np.testing.assert_allclose(decoded, instances.polygons, atol=0.01)
    assert len(exported_model.segment(np.zeros((1, 1), np.uint8), min_score=1)) == 0
    with ShapeIndex(tmp_path / "index", "coefficients", instances.codec) as index:
        ids = index.add(instances)
        assert index.search(instances[1], k=1)[0].id == ids[1]

    images, targets = next(iter(batches))
    background_targets = targets | {"labels": -tf.ones_like(targets["labels"])}
    assert np.isfinite(model.compute_loss(images, background_targets, model(images)))


def test_polarmask_with_paper_strides_and_schedule_reduces_loss(monkeypatch):
    dataset = ese.draw_scenes(2, size=160, seed=3)
    overrides = {"backbone": "darknet_tiny", "long_side": 160, "width": 16, "head_depth": 1}
    model = create_model_from_config("polarmask_coco", dataset, monkeypatch, **overrides)
    learning_rates = []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: learning_rates.append(float(model.optimizer.learning_rate))
    )
    monkeypatch.setitem(schedule._WARMUP_STEPS, "sgd", 2)
    batches = model.batches(dataset, augment=False, batch_size=1, crop_size=160, steps_per_epoch=3)
    losses = model.fit(batches, epochs=12, callbacks=[recorder], verbose=0).history["loss"]
    assert learning_rates == pytest.approx([1e-2] * 8 + [1e-3] * 3 + [1e-4])
    assert losses[-1] < losses[0]
    assert model.segment(dataset[0].image()[:70], min_score=0).polygons.shape[1:] == (36, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detector": "yolo", "strides": (4, 8), "anchors": [(4, 4)] * 3}, "same number"),
        ({"shape_loss": "polar_iou"}, "radial signature"),
        ({"strides": (8, 4)}, "must rise"),
        ({"strides": (32, 64)}, "no stride above 32"),
    ],
)
def test_detector_with_incompatible_options_raises_config_error(scenes, options, message):
    with pytest.raises(ConfigError, match=message):
        ese.Segmenter.for_dataset(scenes, **options)


@pytest.mark.parametrize(("name", "max_detections"), [("faster_rcnn", 100), ("polarmask", 20_000)])
def test_detector_drops_confident_objects_only_at_max_detections(name, max_detections, scenes):
    codec = ese.Codec.fit(scenes, signature="radial")
    detector = DETECTORS[name](codec, 1, (4,), 16, [(24, 24)], "polar_iou", dtype="float32")
    for layer in detector.get_head_layers():
        if layer.name.endswith(("objectness", "classes", "centerness")):
            layer.bias.assign(np.full(layer.bias.shape, 5.0))
    # Every one of the 6,400 cells is a confident candidate.
    feature_maps = dict.fromkeys(("features_4", "geometry_4"), tf.zeros((1, 80, 80, 16)))
    boxes = detector.detect(feature_maps, tf.constant(0.3), tf.constant(max_detections)).boxes
    assert len(boxes) == max_detections or np.max(boxes[:, 3]) >= 320


def test_detector_option_lists_all_detectors():
    # `ModelOptions` repeats the names, because it is validated before TensorFlow is imported.
    assert get_args(ModelOptions.model_fields["detector"].annotation) == tuple(DETECTORS)
