"""Fixtures for the retrieval tests."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import keras_ese as ese
from keras_ese.imaging.decoding import read_image
from keras_ese.inference.model_info import ModelInfo
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import trace_mask
from retrieval import ShapeIndex


@pytest.fixture
def square():
    """A 10 x 10 square at the origin."""
    return np.array([[0, 0], [10, 0], [10, 10], [0, 10]], float)


@pytest.fixture
def bracket():
    """An asymmetric L-shaped polygon with an area of 800."""
    return np.array([[0, 0], [10, 0], [10, 50], [30, 50], [30, 60], [0, 60]], float)


@pytest.fixture(scope="session")
def generate_blobs():
    """A function that generates random asymmetric polygons of shape `(count, 48, 2)`."""

    def generate_blobs(count, seed=0, roughness=0.3):
        rng = np.random.default_rng(seed)
        angles, harmonics = np.arange(48) * np.pi / 24, np.arange(2, 8)
        weights = rng.normal(size=(count, 6)) + 1j * rng.normal(size=(count, 6))
        log_radii = weights * roughness / harmonics @ np.exp(1j * np.outer(harmonics, angles))
        points = 20 * np.exp(log_radii.real + 1j * angles) + (100 + 100j)
        return np.stack([points.real, points.imag], axis=-1)

    return generate_blobs


@pytest.fixture(scope="session")
def transform_polygon():
    """A function that resamples, mirrors, rotates clockwise, scales and translates a polygon."""

    def transform_polygon(polygon, angle=0, scale=1, mirror=False):
        [resampled] = Polygons.from_arrays([polygon]).resample(150, np.array([0.3]))
        points = resampled @ [-1 if mirror else 1, 1j]
        points = points * scale * np.exp(1j * np.radians(angle)) + 500
        return np.stack([points.real, points.imag], axis=-1)

    return transform_polygon


@pytest.fixture
def index(tmp_path):
    """An empty index with the default descriptor."""
    with ShapeIndex(tmp_path / "shapes.index") as index:
        yield index


@pytest.fixture(scope="session")
def codec(generate_blobs):
    return ese.Codec.fit(generate_blobs(300, seed=9), num_coefficients=24)


@pytest.fixture(scope="session")
def make_instances(codec):
    """A function that converts polygons to `Instances`, as if a model had predicted them."""

    def make_instances(polygons, image_size=(200, 200), codec=codec, **kwargs):
        encoded = codec.encode(polygons)
        points = codec.decode(*encoded).astype(np.float32)
        boxes = Polygons.from_arrays(points).compute_boxes()
        scores = np.linspace(0.9, 0.5, len(points))
        labels = np.arange(len(points)) % 2
        return ese.Instances(
            points, boxes, scores, labels, *encoded, codec, ("a", "b"), (1, 2), image_size, **kwargs
        )

    return make_instances


@pytest.fixture
def image_dataset_directory(tmp_path, monkeypatch):
    """The working directory, with 4 images of 3 objects in `data/images` and `data/masks`."""
    monkeypatch.chdir(tmp_path)
    y, x = np.mgrid[:80, :120]
    for image_index in range(4):
        mask = np.zeros((80, 120), np.uint8)
        mask[np.hypot(x - 25, y - 30) < 12 + image_index] = 1
        mask[10 : 50 + 3 * image_index, 55:70] = 2
        mask[(y > 50) & (x > 85 + image_index) & (x - y < 45)] = 3
        for directory, pixels in ("images", (mask > 0) * (80 + x) + y // 2), ("masks", mask):
            (tmp_path / "data" / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"data/{directory}/{image_index}.png")
    return tmp_path


@pytest.fixture
def model(make_instances, codec, monkeypatch):
    """A fake model that segments by thresholding. `ese.load` returns it for any name."""

    def segment(image, min_score=None, page=None, channels=None):
        pixels = read_image(image, page, channels)
        model.calls += 1
        instances = make_instances(trace_mask(pixels[..., 0] > 70), pixels.shape[:2])
        return replace(instances, image=pixels)

    model = SimpleNamespace(segment=segment, info=ModelInfo(("a", "b"), (1, 2), codec), calls=0)
    monkeypatch.setattr(ese, "load", lambda name: model, raising=False)
    monkeypatch.setattr("keras_ese.loading._resolve_model_path", lambda name: Path(__file__))
    return model
