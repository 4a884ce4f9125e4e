"""Augment one image, and compute the targets of keras-ese's `peaks` detector for it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretraining import geometry
from pretraining.contours import POINT_COUNT
from pretraining.settings import SIGNATURE_POINT_COUNT, STRIDES

CROP_SIZE = 224
# The x, y and stride of every cell of every level, in row-major order.
CELLS = np.array(
    [
        (x, y, stride)
        for stride in STRIDES
        for y in range(stride // 2, CROP_SIZE, stride)
        for x in range(stride // 2, CROP_SIZE, stride)
    ],
    np.float32,
)

_LONG_SIDE_RANGE = (208, 448)
_MIN_AREA = 16
# A level is assigned the instances whose square root of area spans this many of its cells.
_LEVEL_SPAN_RANGE = (2.5, 8.0)


class Targets(NamedTuple):
    """The instances of one crop, in pixels. Each array has one row for each instance.

    Attributes:
        labels: Class indices; -1 marks padding and instances outside the crop.
        areas: Polygon areas.
        outlines: `(instances, POINT_COUNT, 2)`, clockwise and evenly spaced.
        signatures: `(instances, SIGNATURE_POINT_COUNT, 2)`, the targets of the decoded points.
        centralities: `(instances, cells)`, from 0 to 1. A cell belongs to one instance.
    """

    labels: Array
    areas: Array
    outlines: Array
    signatures: Array
    centralities: Array


def augment_sample(
    key: Array, image: Array, aspect_ratio: Array, outlines: Array, labels: Array
) -> tuple[Array, Targets]:
    """Return a random crop with values from 0 to 1, and its targets, for one row of a shard."""
    geometry_key, color_key = jax.random.split(key)
    zoom, stretch, flip, *position = jax.random.uniform(geometry_key, (5,))
    aspect_ratio *= 1.3 ** (2 * stretch - 1)
    long_side = _LONG_SIDE_RANGE[0] * (_LONG_SIDE_RANGE[1] / _LONG_SIDE_RANGE[0]) ** zoom
    size = long_side * jnp.minimum(jnp.stack([aspect_ratio, 1 / aspect_ratio]), 1)
    shift = (CROP_SIZE - size) * jnp.clip(1.2 * jnp.stack(position) - 0.1, 0, 1)
    image = jax.image.scale_and_translate(
        _augment_colors(color_key, image / 255),
        (CROP_SIZE, CROP_SIZE, 3),
        (1, 0),
        size / len(image),
        shift,
        "linear",
        antialias=False,
        precision=jax.lax.Precision.DEFAULT,
    )
    outlines = outlines.astype(jnp.float32) * size + shift
    image = jnp.where(flip < 0.5, image[:, ::-1], image)
    outlines = jnp.where(
        flip < 0.5, outlines.at[..., 0].set(CROP_SIZE - outlines[..., 0]), outlines
    )
    return image.astype(jnp.bfloat16), compute_targets(outlines, labels)


def _augment_colors(key: Array, image: Array) -> Array:
    values = jax.random.uniform(key, (7,), minval=-1)
    gain, offset, saturation, is_gray = values[0], values[1], values[2], values[3] > 0.7
    gray = image.mean(axis=-1, keepdims=True)
    chroma = image * (1 + 0.06 * values[4:]) - gray
    image = gray + jnp.where(is_gray, 0, 1 + 0.4 * saturation) * chroma
    return jnp.clip(image * 1.35**gain + 0.07 * offset, 0, 1)


def compute_targets(outlines: Array, labels: Array) -> Targets:
    """Clip `(instances, points, 2)` outlines to the crop, and assign cells to them."""
    outlines = jax.vmap(lambda points: geometry.clip_polygon(points, CROP_SIZE))(outlines)
    signed_areas = jax.vmap(geometry.compute_signed_area)(outlines)
    outlines = jnp.where(signed_areas[:, None, None] < 0, outlines[:, ::-1], outlines)
    labels = jnp.where(jnp.abs(signed_areas) >= _MIN_AREA, labels, -1)
    areas = jnp.maximum(jnp.abs(signed_areas), _MIN_AREA)
    signatures = jax.vmap(lambda p: geometry.compute_signature(p, SIGNATURE_POINT_COUNT))(outlines)
    outlines = jax.vmap(lambda points: geometry.resample_polygon(points, POINT_COUNT))(outlines)
    centralities = jax.vmap(_compute_centralities)(outlines, areas) * (labels >= 0)[:, None]
    # Of two instances that are equally central in a cell, the smaller one is assigned to it.
    priorities = centralities - 1e-3 * jnp.log1p(jnp.sqrt(areas))[:, None]
    centralities = jnp.where(priorities >= priorities.max(axis=0), centralities, 0)
    return Targets(labels, areas, outlines, signatures, centralities)


def _compute_centralities(outline: Array, area: Array) -> Array:
    """Return each cell's depth in the outline, relative to the deepest cell of its level."""
    depths = geometry.compute_signed_distances(jnp.asarray(CELLS[:, :2]), outline[::4])
    level_starts = np.searchsorted(CELLS[:, 2], STRIDES[1:])
    levels = []
    for stride, level_depths in zip(STRIDES, jnp.split(depths, level_starts), strict=True):
        span, deepest = jnp.sqrt(area) / stride, level_depths.max()
        is_large_enough = (span >= _LEVEL_SPAN_RANGE[0]) | (stride == STRIDES[0])
        is_small_enough = (span <= _LEVEL_SPAN_RANGE[1]) | (stride == STRIDES[-1])
        centralities = 1 - (deepest - level_depths) / jnp.maximum(deepest, stride / 2)
        levels.append(jnp.maximum(centralities, 0) * is_large_enough * is_small_enough)
    return jnp.concatenate(levels)
