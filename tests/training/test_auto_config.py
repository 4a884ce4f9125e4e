import numpy as np

import keras_ese as ese
from keras_ese.training.auto_config import resolve_model_options
from keras_ese.training.options import ModelOptions


def test_model_options_for_photos_use_letterboxing_and_fixed_intensity(scenes):
    options, _ = resolve_model_options(scenes, None, ModelOptions())
    assert options.long_side and (options.channels, options.intensity) == (3, "fixed")


def test_model_options_for_microscopy_use_scale_and_robust_intensity():
    label_image = np.kron(np.arange(1, 101).reshape(10, 10), np.pad(np.ones((60, 60), int), 10))
    options, _ = resolve_model_options(
        ese.Dataset.from_arrays([np.uint16(label_image > 0) * 900], [label_image]),
        None,
        ModelOptions(),
    )
    assert (options.long_side, options.scale, options.channels, options.intensity) == (
        None,
        0.5,
        1,
        "robust",
    )


def test_model_options_for_dense_image_pass_validation_on_load():
    label_image = np.kron(np.arange(1, 3601).reshape(60, 60), np.pad(np.ones((2, 2), int), (0, 1)))
    dataset = ese.Dataset.from_arrays([np.uint8(label_image > 0) * 200], [label_image])
    options, _ = resolve_model_options(dataset, None, ModelOptions.from_dict({"scale": 1}))
    assert ModelOptions.from_dict(options.model_dump()).max_detections == 20_000
