"""Augmentation with imaging artifacts, which the model learns to treat as background.

All intensities are normalized: 0 is the background, and 1 is the brightest objects.
"""

import cv2
import numpy as np

from keras_ese.inference.model_info import INTENSITY_LIMITS
from keras_ese.training.augmentation.copy_paste import Crop

# The probability of each artifact in a crop. They are independent.
_SATURATION_PROBABILITY = 0.1
_SCALE_BAR_PROBABILITY = 0.3
_LINE_PROBABILITY = 0.15
_DUST_PROBABILITY = 0.12
_MARGIN_PROBABILITY = 0.15

_OVERLAY_INTENSITY_RANGE = (0.7, 6.0)
# The fraction of overlays with intensity 0: black ones, and those that `erase_overlays` erases.
_DARK_OVERLAY_PROBABILITY = 0.3
# The fraction of overlays that are positioned at an instance, which must still be detected.
_OVERLAP_PROBABILITY = 0.8
# Dust is brighter than any typical object, so that small objects remain distinguishable from it.
_DUST_INTENSITY_RANGE = (3.0, 20.0)
_DUST_RADIUS_RANGE = (1.5, 10.0)
# An instance is no longer a target if artifacts cover more than this fraction of its outline.
_MAX_OCCLUDED_FRACTION = 0.8
_OCCLUSION_POINT_COUNT = 16
# An instance that a margin clips to fewer pixels than this is no longer a target.
_MIN_CLIPPED_AREA = 6.0
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX)


def add_artifacts(crop: Crop, rng: np.random.Generator) -> Crop:
    """Add a random subset of saturation, a scale bar, a defective line, dust and a margin.

    Args:
        crop: A crop with any channel count. Its `pixels` are modified in place.
        rng: The source of randomness.

    Returns:
        `crop` without the instances that are no longer visible. A partly occluded instance keeps
        its whole outline, except that a margin clips it as the edge of an image does.
    """
    for probability, add_artifact in (
        (_SATURATION_PROBABILITY, saturate_instance),
        (_DUST_PROBABILITY, add_dust),
        (_LINE_PROBABILITY, add_line),
        (_MARGIN_PROBABILITY, add_margin),
        (_SCALE_BAR_PROBABILITY, add_scale_bar),
    ):
        if rng.random() < probability:
            crop = add_artifact(crop, rng)
    return crop


def saturate_instance(crop: Crop, rng: np.random.Generator) -> Crop:
    """Overexpose one instance, so that brightness alone does not identify an artifact."""
    if not len(crop.labels):
        return crop
    outline = crop.outlines.take(rng.integers(len(crop.labels), size=1)).points
    mask = np.zeros(crop.pixels.shape[:2], np.float32)
    cv2.fillPoly(mask, [np.rint(outline - 0.5).astype(np.int32)], 1)
    weights = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.7, 2))[..., None]
    exposed = crop.pixels * (1 + weights**2 * _sample_log_uniform((1.0, 10.0), rng))
    saturation_level = min(rng.uniform(1, 6), INTENSITY_LIMITS[1])
    crop.pixels[:] = np.maximum(crop.pixels, np.minimum(exposed, saturation_level))
    return crop


def add_dust(crop: Crop, rng: np.random.Generator) -> Crop:
    """Add 1 to 3 very bright specks, each a blurred ellipse or irregular polygon."""
    size = len(crop.pixels)
    for _ in range(rng.integers(1, 4)):
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        radii = rng.uniform(*_DUST_RADIUS_RANGE) * (
            1 + rng.random() ** 2 * rng.uniform(-0.5, 0.5, 16)
        )
        points = radii * np.stack([np.cos(angles), np.sin(angles) * (1 - 0.6 * rng.random() ** 2)])
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 180), 1)[:, :2]
        vertices = (rotation @ points).T + rng.uniform(0, size, 2)
        mask = np.zeros((size, size), np.float32)
        cv2.fillPoly(mask, [np.rint(vertices).astype(np.int32)], 1)
        mask = cv2.GaussianBlur(mask, (0, 0), _sample_log_uniform((0.4, 2.0), rng))
        speck = mask * _sample_log_uniform(_DUST_INTENSITY_RANGE, rng)
        channel_gains = rng.uniform(0.3, 1, (crop.pixels.shape[2],))
        brightened = crop.pixels + speck[..., None] * (channel_gains / channel_gains.max())
        crop.pixels[:] = np.maximum(crop.pixels, np.minimum(brightened, INTENSITY_LIMITS[1]))
        crop = _drop_occluded_instances(crop, speck > 2)
    return crop


def add_line(crop: Crop, rng: np.random.Generator) -> Crop:
    """Add a saturated or dead column or row, 1 to 3 pixels wide."""
    mask = np.zeros(crop.pixels.shape[:2], np.float32)
    is_row = rng.random() < 0.3
    start = _sample_position(crop, rng)[int(is_row)]
    mask[:, start : start + rng.choice([1, 1, 2, 3])] = 1
    return _blend_overlay(crop, mask.T if is_row else mask, rng)


def add_scale_bar(crop: Crop, rng: np.random.Generator) -> Crop:
    """Add a horizontal or vertical bar. Half of the bars have a caption."""
    size = len(crop.pixels)
    mask = np.zeros((size, size), np.uint8)
    length, thickness = int(rng.integers(20, 160)), int(_sample_log_uniform((2, 16), rng))
    is_vertical = rng.random() < 0.15
    x, y = _sample_position(crop, rng)[:: -1 if is_vertical else 1]
    left, top = x - int(rng.integers(length)), y - int(rng.integers(thickness))
    cv2.rectangle(mask, (left, top), (left + length, top + thickness - 1), 255, cv2.FILLED)
    if rng.random() < 0.5:
        caption = f"{rng.integers(1, 10 ** rng.integers(1, 4))} {rng.choice(['um', 'nm', 'mm'])}"
        font, font_scale = int(rng.choice(_FONTS)), _sample_log_uniform((0.3, 1.1), rng)
        stroke_width = int(rng.integers(1, 3))
        text_height = cv2.getTextSize(caption, font, font_scale, stroke_width)[0][1]
        baseline = top - 4 if rng.random() < 0.5 else top + thickness + text_height + 3
        cv2.putText(
            mask, caption, (left, baseline), font, font_scale, 255, stroke_width, cv2.LINE_AA
        )
    opacity = mask.astype(np.float32) / 255
    if rng.random() < 0.25:  # Resizing and lossy compression blur the edges.
        opacity = cv2.GaussianBlur(opacity, (3, 3), rng.uniform(0.3, 0.8))
    return _blend_overlay(crop, opacity.T if is_vertical else opacity, rng)


def add_margin(crop: Crop, rng: np.random.Generator) -> Crop:
    """Replace one side with a constant below the background, as zeros from stitching are."""
    size = len(crop.pixels)
    axis, width = rng.integers(2), rng.integers(1, size // 3)
    origin, extent = np.zeros(2, int), np.full(2, size)
    origin[axis] = rng.choice([0, width])
    extent[axis] -= width
    (left, top), (right, bottom) = origin, origin + extent
    is_margin = np.ones((size, size), bool)
    is_margin[top:bottom, left:right] = False
    crop.pixels[is_margin] = max(rng.uniform(-2, 0), INTENSITY_LIMITS[0])

    outlines = crop.outlines.transform(np.column_stack([np.eye(2), -origin]))
    outlines, instance_indices = outlines.clip(*extent)
    is_target = outlines.compute_areas() >= _MIN_CLIPPED_AREA
    return crop._replace(
        outlines=outlines.take(is_target).transform(np.column_stack([np.eye(2), origin])),
        labels=crop.labels[instance_indices[is_target]],
    )


def _sample_position(crop: Crop, rng: np.random.Generator) -> list[int]:
    """Sample the `[x, y]` of a pixel of the crop, usually near the outline of an instance."""
    size = len(crop.pixels)
    position = rng.uniform(0, size, 2)
    if len(crop.labels) and rng.random() < _OVERLAP_PROBABILITY:
        position = rng.choice(crop.outlines.points) + rng.normal(0, 4, 2)
    return [int(coordinate) for coordinate in position.clip(0, size - 1)]


def _blend_overlay(crop: Crop, opacity: np.ndarray, rng: np.random.Generator) -> Crop:
    """Blend one random intensity into all channels, with `opacity` of shape `(size, size)`."""
    is_dark = rng.random() < _DARK_OVERLAY_PROBABILITY
    intensity = 0 if is_dark else _sample_log_uniform(_OVERLAY_INTENSITY_RANGE, rng)
    is_covered = opacity > 0
    covered = crop.pixels[is_covered]
    blended = covered + opacity[is_covered, None] * (intensity - covered)
    crop.pixels[is_covered] = blended.clip(*INTENSITY_LIMITS)
    return _drop_occluded_instances(crop, opacity > 0.5)


def _drop_occluded_instances(crop: Crop, is_occluded: np.ndarray) -> Crop:
    if not len(crop.labels):
        return crop
    points = crop.outlines.resample(_OCCLUSION_POINT_COUNT).astype(int)
    columns, rows = points.clip(0, len(is_occluded) - 1).transpose(2, 0, 1)
    is_visible = is_occluded[rows, columns].mean(axis=1) <= _MAX_OCCLUDED_FRACTION
    return crop._replace(outlines=crop.outlines.take(is_visible), labels=crop.labels[is_visible])


def _sample_log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))
