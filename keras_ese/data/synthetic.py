"""Synthetic images with exact labels, for demos and tests that need no external data."""

import cv2
import numpy as np

from keras_ese.data.dataset import Dataset

CLASS_NAMES = ("leaf", "tile", "star")

# OpenCV takes subpixel coordinates as fixed-point integers with this many fractional bits.
_FRACTIONAL_BITS = 4


def draw_scenes(count: int, size: int = 160, seed: int = 0) -> Dataset:
    """Generate a dataset of non-overlapping leaves, tiles and stars in random colors.

    Args:
        count: The number of images.
        size: The height and width of each image, in pixels.
        seed: The random seed. The same arguments always generate the same dataset.

    Returns:
        An in-memory dataset of RGB uint8 images, with the classes `leaf`, `tile` and `star`.

    Example:
        ```python
        train, val = ese.draw_scenes(200, size=128).split(0.1)
        ```
    """
    rng = np.random.default_rng(seed)
    scenes = [_draw_scene(size, rng) for _ in range(count)]
    images, label_images, classes = zip(*scenes, strict=True)
    return Dataset.from_arrays(images, label_images, classes, CLASS_NAMES)


def _draw_scene(
    size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
    """Draw one image, and return it with its label image and the class of each instance ID."""
    image = cv2.resize(rng.uniform(10, 90, (4, 4, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    label_image = np.zeros((size, size), np.int32)
    label_by_id: dict[int, int] = {}
    for _ in range(3 * rng.integers(2, 6)):
        label = int(rng.integers(len(CLASS_NAMES)))
        radius = rng.uniform(0.08, 0.17) * size
        rotation = np.exp(2j * np.pi * rng.random())
        outline = _sample_outline(label, rng) * radius * rotation
        outline += complex(*rng.uniform(radius, size - radius, 2))
        points = np.stack([outline.real, outline.imag], axis=1)
        vertices = np.rint(2**_FRACTIONAL_BITS * points).astype(np.int32)
        canvas = np.zeros((size, size), np.uint8)
        mask = cv2.fillPoly(canvas, [vertices], 1, shift=_FRACTIONAL_BITS).view(bool)
        if not label_image[mask].any():
            instance_id = len(label_by_id) + 1
            label_by_id[instance_id] = label
            label_image[mask] = instance_id
            image[mask] = rng.uniform(90, 250, 3)
    image = cv2.GaussianBlur(image, (0, 0), 0.6) + rng.normal(0, 5, image.shape)
    return image.clip(0, 255).astype(np.uint8), label_image, label_by_id


def _sample_outline(label: int, rng: np.random.Generator) -> np.ndarray:
    """Sample an outline of class `label` with a radius of about 1, as complex `x + iy` points."""
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    if CLASS_NAMES[label] == "leaf":
        half_width, curvature = rng.uniform(0.35, 0.6), rng.uniform(-0.3, 0.3)
        x = np.cos(angles)
        y = half_width * np.sin(angles) * np.abs(np.sin(angles)) ** 0.6 + curvature * x**2
        return x + 1j * y
    if CLASS_NAMES[label] == "tile":
        aspect_ratio = rng.uniform(0.5, 1)
        return 0.75 * (np.array([1, -1, -1, 1]) + 1j * aspect_ratio * np.array([1, 1, -1, -1]))
    lobe_count = rng.integers(4, 7)
    return (0.8 + 0.2 * np.cos(lobe_count * angles)) * np.exp(1j * angles)
