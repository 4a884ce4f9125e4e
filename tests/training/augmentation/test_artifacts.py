"""Augmentation with imaging artifacts."""

import numpy as np
import pytest

from keras_ese.inference.model_info import INTENSITY_LIMITS
from keras_ese.shapes.geometry import Polygons
from keras_ese.training.augmentation import artifacts
from keras_ese.training.augmentation.copy_paste import Crop

CROP_SIZE = 64
BACKGROUND_INTENSITY = 0.125


def create_crop(side_length, channel_count=1):
    """Return a crop with a 4 x 4 grid of squares of intensity 0.5, each with its own label."""
    pixels = np.full((CROP_SIZE, CROP_SIZE, channel_count), BACKGROUND_INTENSITY, np.float32)
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float)
    origins = 2 + 16 * np.indices((4, 4)).reshape(2, -1).T
    for left, top in origins:
        pixels[top : top + side_length, left : left + side_length] = 0.5
    outlines = Polygons.from_arrays([origin + side_length * unit_square for origin in origins])
    return Crop(pixels, outlines, np.arange(16), [])


@pytest.mark.parametrize("channel_count", [1, 3, 5])
@pytest.mark.parametrize("has_instances", [False, True])
def test_add_artifacts_keeps_crop_valid_and_depends_only_on_seed(channel_count, has_instances):
    changed_count = 0
    for seed in range(40):
        original, *crops = (create_crop(12, channel_count) for _ in range(3))
        if not has_instances:
            crops = [Crop(it.pixels, Polygons.from_arrays([]), it.labels[:0], []) for it in crops]
        first, second = (artifacts.add_artifacts(it, np.random.default_rng(seed)) for it in crops)
        np.testing.assert_array_equal(first.pixels, second.pixels)
        assert (
            INTENSITY_LIMITS[0] <= first.pixels.min() <= first.pixels.max() <= INTENSITY_LIMITS[1]
        )
        assert len(first.outlines) == len(first.labels)
        changed_count += (first.pixels != original.pixels).any()
    assert 10 < changed_count < 35


def test_add_margin_clips_outlines_to_visible_pixels():
    for seed in range(30):
        crop = artifacts.add_margin(create_crop(12), np.random.default_rng(seed))
        visible_areas = (crop.pixels == 0.5).reshape(4, 16, 4, 16).sum(axis=(1, 3)).T.ravel()
        assert crop.pixels.min() <= 0
        assert crop.labels.tolist() == np.flatnonzero(visible_areas).tolist()
        np.testing.assert_allclose(crop.outlines.compute_areas(), visible_areas[crop.labels])


@pytest.mark.parametrize("add_artifact", [artifacts.add_scale_bar, artifacts.add_dust])
def test_artifact_removes_only_occluded_instances(add_artifact):
    removed_count = 0
    for seed in range(40):
        crop = add_artifact(create_crop(4), np.random.default_rng(seed))
        is_unchanged = (crop.pixels == 0.5).reshape(4, 16, 4, 16)
        visible_areas = is_unchanged.sum(axis=(1, 3)).T.ravel()
        removed_labels = np.setdiff1d(np.arange(16), crop.labels)
        assert (visible_areas[removed_labels] <= 4).all()
        np.testing.assert_allclose(crop.outlines.compute_areas(), 16)
        removed_count += len(removed_labels)
    assert removed_count > 0


def test_add_line_spans_crop_and_keeps_instances():
    for seed in range(20):
        crop = artifacts.add_line(create_crop(12), np.random.default_rng(seed))
        changed_count = (crop.pixels != create_crop(12).pixels).sum()
        assert changed_count / CROP_SIZE in (1, 2, 3)
        assert len(crop.labels) == 16


def test_saturate_instance_brightens_instance_and_keeps_its_label():
    crop = artifacts.saturate_instance(create_crop(12), np.random.default_rng(0))
    assert (crop.pixels[8::16, 8::16] > 0.9).sum() == 1
    assert len(crop.labels) == 16
