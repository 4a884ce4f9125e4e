"""Augmented crops of the shards, with their teacher features and their boxes as ellipses."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from keras_ese.inference.model_info import InputScaling
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.signatures import compute_ray_directions
from keras_ese.training.augmentation.transforms import Augmenter
from keras_ese.training.sample_cache import ResizedSample

TEACHER_STRIDE = 16

# The fraction of crops that are drawn from the shards with teacher features.
_DISTILLED_FRACTION = 0.75
# The longer side of a photo, as a multiple of the side of the crop.
_LONG_SIDE_RANGE = (1.0, 2.0)
_MIN_BOX_SIDE = 6
_ELLIPSE = compute_ray_directions(16).T / 2


class Batch(NamedTuple):
    """Crops with values from 0 to 1, and their targets.

    Attributes:
        images: `(batch, size, size, 3)`.
        targets: The instances. Their outlines are the ellipses inscribed in their boxes.
        teacher_features: `(batch, rows, columns, components)`, at `TEACHER_STRIDE`.
        teacher_weights: `(batch, rows, columns)`: 1 where a cell has a feature, and 0 elsewhere.
    """

    images: np.ndarray
    targets: InstanceTargets
    teacher_features: np.ndarray
    teacher_weights: np.ndarray


class Shard:
    """The arrays of one shard, and its teacher features if they are stored beside it."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self.jpegs = np.split(arrays["jpeg_bytes"], arrays["jpeg_lengths"].cumsum()[:-1])
            self.aspect_ratios = arrays["aspect_ratios"]
            self.boxes, self.labels = arrays["boxes"], arrays["labels"]
        features_path = path.with_suffix(".features.npy")
        self.features = np.load(features_path) if features_path.exists() else None


def generate_batch(shards: list[Shard], seed: int, batch_size: int, crop_size: int) -> Batch:
    """Return random crops. At least one of `shards` must have teacher features."""
    rng = np.random.default_rng(seed)
    distilled = [shard for shard in shards if shard.features is not None]
    component_count = next(s.features.shape[-1] for s in shards if s.features is not None)
    augmenter = Augmenter(InputScaling(crop_size), crop_size, color=0.7)
    cell_centers = np.arange(TEACHER_STRIDE / 2, crop_size, TEACHER_STRIDE)
    grid_shape = (batch_size, len(cell_centers), len(cell_centers))
    features = np.zeros((*grid_shape, component_count), np.float32)
    weights = np.zeros(grid_shape, np.float32)
    images, boxes, labels = [], [], []
    for index in range(batch_size):
        candidates = distilled if index < _DISTILLED_FRACTION * batch_size else shards
        shard = candidates[rng.integers(len(candidates))]
        row = rng.integers(len(shard.jpegs))
        size, shift = _sample_placement(shard.aspect_ratios[row], crop_size, rng)
        pixels = cv2.imdecode(shard.jpegs[row], cv2.IMREAD_COLOR_RGB)
        sample = ResizedSample(pixels, np.array([0, 255]), *[None] * 4)  # type: ignore[arg-type]
        transform = np.column_stack([np.diag(size / len(pixels)), shift])
        images.append(augmenter.render_crop(sample, transform, rng))
        corners = np.sort(shard.boxes[row].reshape(-1, 2, 2) * size + shift, axis=1)
        boxes.append(corners.clip(0, crop_size))
        labels.append(shard.labels[row])
        if shard.features is not None:
            positions = (cell_centers - shift[:, None]) / size[:, None]
            x, y = (_compute_interpolation(axis, shard.features.shape[1]) for axis in positions)
            features[index] = x @ np.tensordot(y, np.float32(shard.features[row]), 1)
            weights[index] = np.outer(y.sum(axis=1), x.sum(axis=1))
    targets = _create_targets(np.array(boxes, np.float32), np.array(labels, np.int32))
    return Batch(np.stack(images), targets, features, weights)


def _sample_placement(
    aspect_ratio: float, crop_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a photo's size and offset in a crop. A negative width flips it."""
    aspect_ratio *= 1.25 ** rng.uniform(-1, 1)
    long_side = crop_size * np.exp(rng.uniform(*np.log(_LONG_SIDE_RANGE)))
    size = long_side * np.minimum([aspect_ratio, 1 / aspect_ratio], 1)
    shift = (crop_size - size) * rng.uniform(-0.1, 1.1, 2).clip(0, 1)
    if rng.random() < 0.5:
        size[0], shift[0] = -size[0], crop_size - shift[0]
    return size, shift


def _compute_interpolation(positions: np.ndarray, grid_size: int) -> np.ndarray:
    """Return `(positions, grid_size)` linear weights, which are 0 outside the range 0 to 1."""
    coordinates = (positions * grid_size - 0.5).clip(0, grid_size - 1)
    weights = np.maximum(1 - np.abs(coordinates[:, None] - np.arange(grid_size)), 0)
    return (weights * (np.abs(positions - 0.5) < 0.5)[:, None]).astype(np.float32)


def _create_targets(corners: np.ndarray, labels: np.ndarray) -> InstanceTargets:
    """Convert padded `(batch, instances, 2, 2)` box corners to targets."""
    sizes = corners[:, :, 1] - corners[:, :, 0]
    is_target = (labels >= 0) & (sizes.min(axis=-1) >= _MIN_BOX_SIDE)
    corners, sizes = corners[is_target], sizes[is_target]
    centers = corners.mean(axis=1)
    outlines = np.float32(centers[..., None] + sizes[..., None] * _ELLIPSE)
    return InstanceTargets(
        image_indices=np.int32(is_target.nonzero()[0]),
        labels=labels[is_target],
        boxes=corners.reshape(-1, 4),
        areas=np.float32(np.pi / 4) * sizes.prod(axis=1),
        centers=centers,
        signatures=outlines,
        outlines=outlines,
    )
