"""Fixtures for all test directories."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import keras_ese as ese
from keras_ese.shapes.masks import decode_rles

pytest_plugins = ["tests.serving_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_root():
    """The directory of the real datasets. The test is skipped if they are missing."""
    root = Path(os.environ.get("KERAS_ESE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (root / "nuclei").is_dir():
        pytest.skip("requires the real datasets: set KERAS_ESE_DATA")
    return root


@pytest.fixture(scope="session")
def scenes():
    """A dataset of 12 synthetic 96 x 96 RGB images that `trained_model` was not trained on."""
    return ese.draw_scenes(12, size=96, seed=1)


@pytest.fixture(scope="session")
def trained_model():
    """A three-class Segmenter with `long_side=96`, trained on synthetic data. Do not modify it."""
    import keras

    keras.utils.set_random_seed(0)
    train_dataset, validation_dataset = ese.draw_scenes(130, size=96).split(0.1)
    model = ese.Segmenter.for_dataset(train_dataset, long_side=96, strides=(4,), width=32)
    batches = model.batches(
        train_dataset, crop_size=96, steps_per_epoch=400, rotation=180, zoom=1.2
    )
    model.fit(batches, callbacks=[ese.MaskAP(validation_dataset)], verbose=0)
    return model


@pytest.fixture
def scene_files(tmp_path, scenes):
    """A dataset directory with `scenes` as PNG files in `images/` and label images in `masks/`."""
    directory = tmp_path / "data"
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index, sample in enumerate(scenes):
        masks = decode_rles(sample.rles())
        label_image = np.uint8(np.tensordot(np.arange(1, len(masks) + 1), masks, 1))
        Image.fromarray(sample.image()).save(directory / "images" / f"{index}.png")
        Image.fromarray(label_image).save(directory / "masks" / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def wait_until():
    """A function that polls `condition()` until it is true, and fails after `timeout` seconds."""

    def wait_until(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
            time.sleep(0.02)

    return wait_until
