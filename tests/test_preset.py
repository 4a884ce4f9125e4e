"""The bundled `nuclei` preset."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.spatial import KDTree

import keras_ese as ese
from keras_ese.inference import tiling
from keras_ese.inference.predictor import AUTO_LEVELS
from keras_ese.loading import PRESETS


@pytest.fixture(scope="module")
def nuclei_model():
    return ese.load("nuclei")


def draw_disk_grid(row_count, column_count, seed=0):
    """Return an image of dim, noisy disks on a jittered grid, and their centers."""
    rng = np.random.default_rng(seed)
    centers = 37 * (np.indices((column_count, row_count)).reshape(2, -1).T + 0.5)
    centers += rng.uniform(-5, 5, centers.shape)
    pixels = np.indices((37 * column_count, 37 * row_count)).T + 0.5
    disks = (10.5 - KDTree(centers).query(pixels)[0]).clip(0, 1)
    return np.uint8(12 + 40 * disks + rng.normal(0, 1.5, disks.shape)), centers


def assert_each_disk_detected_once(instances, centers):
    distances, nearest_indices = KDTree(centers).query(instances.centers)
    assert sorted(nearest_indices) == list(range(len(centers)))
    assert distances.max() < 1
    np.testing.assert_allclose(instances.areas, np.pi * 10**2, rtol=0.2)


def test_preset_file_is_under_5_mb():
    assert PRESETS["nuclei"].stat().st_size < 5e6


@pytest.mark.parametrize("shape", [(1, 1), (7, 9)])
def test_preset_detects_disks_at_8_and_16_bits(nuclei_model, shape):
    image, centers = draw_disk_grid(*shape)
    assert_each_disk_detected_once(nuclei_model.segment(image), centers)
    assert_each_disk_detected_once(nuclei_model.segment(image * np.uint16(40) + 500), centers)


def add_artifact(image, artifact):
    """Return a copy of an image of dim disks, with an artifact and an unchanged origin."""
    image = image.copy()
    match artifact:
        case "scale_bar":
            image[-12:-6, -90:-10] = 255
        case "captioned_scale_bar":
            canvas = Image.fromarray(add_artifact(image, "scale_bar"))
            ImageDraw.Draw(canvas).text((110, len(image) - 31), "80 um", 255, font_size=16)
            image = np.asarray(canvas)
        case "jpeg_scale_bar":
            image = cv2.imdecode(cv2.imencode(".jpg", add_artifact(image, "scale_bar"))[1], 0)
        case "blurred_dust":
            speck = cv2.circle(np.zeros(image.shape), (60, len(image) - 16), 6, 900, cv2.FILLED)
            image = np.uint16(image + cv2.GaussianBlur(speck, (0, 0), 0.8))
        case "saturated_column":
            image[:, 92] = 255
        case "dust":
            image[-24:-14, 20:30] = 250
        case "zero_margin":
            image = np.pad(image * np.uint16(10) + 2000, (0, 150))
        case "empty_area":
            field = np.uint8(np.random.default_rng(1).normal(12, 1.5, (900, 900)))
            field[: len(image), : image.shape[1]] = image
            image = field
    return image


@pytest.mark.parametrize(
    ("artifact", "grid_size"),
    [
        ("scale_bar", 5),
        ("captioned_scale_bar", 5),
        ("jpeg_scale_bar", 5),
        ("saturated_column", 5),
        ("dust", 5),
        ("blurred_dust", 5),
        ("zero_margin", 5),
        ("empty_area", 1),
    ],
)
def test_preset_count_and_areas_do_not_depend_on_artifact(nuclei_model, artifact, grid_size):
    image, centers = draw_disk_grid(grid_size, grid_size)
    free_rows = np.random.default_rng(2).normal(12, 1.5, (32, image.shape[1]))
    image = cv2.GaussianBlur(np.vstack([image, np.uint8(free_rows)]), (3, 3), 0.5)
    expected, actual = nuclei_model.segment([image, add_artifact(image, artifact)])
    assert len(actual) == len(expected) == len(centers)
    assert actual.areas.mean() == pytest.approx(expected.areas.mean(), rel=0.05)


@pytest.mark.parametrize("region", [np.s_[:37, :37], np.s_[:]], ids=["one", "all"])
@pytest.mark.parametrize("gain", [7, 12])
def test_preset_detects_saturated_disks(nuclei_model, region, gain):
    image, centers = draw_disk_grid(5, 5)
    exposure = cv2.GaussianBlur(np.float32(image), (0, 0), 1.5)
    exposure[region] = 12 + gain * (exposure[region] - 12)
    instances = nuclei_model.segment(np.uint8(exposure.clip(0, 255)))
    assert sorted(KDTree(centers).query(instances.centers)[1]) == list(range(len(centers)))


@pytest.mark.parametrize(("mean", "deviation", "quality"), [(3, 1, 50), (5, 2, 30), (5, 2, 75)])
def test_preset_on_empty_dark_jpeg_detects_nothing(nuclei_model, mean, deviation, quality):
    pixels = np.uint8(np.random.default_rng(0).normal(mean, deviation, (256, 256)).round().clip(0))
    data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    assert len(nuclei_model.segment(data)) == 0


def test_preset_in_dense_field_detects_every_disk(nuclei_model):
    offsets = np.indices((504, 504)) % 14 - 6.5
    disks = (4.5 - np.hypot(*offsets)).clip(0, 1)
    image = np.uint8(12 + 80 * disks + np.random.default_rng(0).normal(0, 1.5, disks.shape))
    assert len(nuclei_model.segment(image)) == 36 * 36


@pytest.mark.parametrize("long_side", [None, 370])
def test_segment_with_detection_limit_detects_every_disk(long_side):
    model = ese.load("nuclei")
    scaling = replace(model.info.scaling, long_side=long_side)
    model.info = replace(model.info, scaling=scaling, max_detections=90)
    image, centers = draw_disk_grid(10, 10)
    assert len(model.run(image[..., None], 0.42, AUTO_LEVELS)["scores"]) == 90
    assert_each_disk_detected_once(model.segment(image), centers)


def test_preset_on_noise_detects_nothing(nuclei_model):
    image = np.uint16(np.random.default_rng(0).normal(500, 8, (300, 300)))
    assert len(nuclei_model.segment(image)) == 0


def test_preset_with_tiling_matches_untiled_detections(nuclei_model, monkeypatch):
    image, centers = draw_disk_grid(19, 23)
    untiled = nuclei_model.segment(image)
    monkeypatch.setattr(tiling, "MAX_UNTILED_PIXELS", 1)
    monkeypatch.setattr(tiling, "_TILE_SIZE", 1)
    tiled = nuclei_model.segment(image)
    assert_each_disk_detected_once(tiled, centers)
    assert (np.diff(tiled.scores) <= 0).all()
    nearest_indices = KDTree(untiled.centers).query(tiled.centers)[1]
    np.testing.assert_allclose(tiled.boxes, untiled.boxes[nearest_indices], atol=0.3)


def test_preset_on_real_nuclei_exceeds_minimum_mask_ap(nuclei_model, data_root):
    dataset = ese.Dataset.load(data_root / "nuclei", "test")
    assert ese.evaluate(nuclei_model, dataset)["mask_ap"] > 0.6
