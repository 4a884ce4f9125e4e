"""Inference on overlapping tiles, for images that are too large for one forward pass."""

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from keras_ese.inference.model_info import ModelInfo

# Detections as a table: each array has one row per instance.
type Columns = dict[str, np.ndarray]

# The maximum area of the network input in one forward pass.
MAX_UNTILED_PIXELS = 2048 * 2048

# The lengths below are in pixels of the network input. Tiles start at multiples of the largest
# stride, so that an object has the same features in every tile and in an untiled pass.
_TILE_ALIGNMENT = 32
_TILE_SIZE = 1024
_CONTEXT_MARGIN = 32
# The maximum difference between the centers that two tiles predict for one object.
_CENTER_TOLERANCE = 8

_DUPLICATE_IOU_THRESHOLD = 0.5


class _TileSpan(NamedTuple):
    """The extent of a tile along one axis, in image pixels.

    The tile reads the pixels `start:stop`. Its interior, which excludes the overlap margins,
    contains the centers of the detections that are assigned to it.
    """

    start: int
    stop: int
    interior_start: float
    interior_stop: float


def requires_tiling(info: ModelInfo, height: int, width: int) -> bool:
    """Test whether an image of this size exceeds `MAX_UNTILED_PIXELS` after resizing."""
    scaling = info.scaling
    return not scaling.long_side and height * width * scaling.scale**2 > MAX_UNTILED_PIXELS


def run_tiled(
    run: Callable[[np.ndarray], Columns],
    pixels: np.ndarray,
    info: ModelInfo,
    tile_size: int | None = None,
) -> Columns:
    """Run inference on each tile, and keep each object once, from a tile that fully contains it.

    Args:
        run: The inference function, which receives one tile.
        pixels: The image, of shape `(height, width, channels)`.
        info: The model's metadata, which determines the size and overlap of the tiles.
        tile_size: The side of a tile without its overlap, in pixels of the network input.

    Returns:
        The detections, in the coordinates of `pixels`, sorted by descending score.
    """
    tolerance = _CENTER_TOLERANCE / info.scaling.scale
    height, width = pixels.shape[:2]
    tile_detections, tile_edge_distances = [], []
    spans = (_compute_spans(length, info, tile_size) for length in (height, width))
    for y_span, x_span in product(*spans):
        detections = run(pixels[y_span.start : y_span.stop, x_span.start : x_span.stop])
        origin = np.array([x_span.start, y_span.start], np.float32)
        detections["polygons"] = detections["polygons"] + origin
        detections["centers"] = detections["centers"] + origin
        detections["boxes"] = detections["boxes"] + np.tile(origin, 2)
        edge_distances = _compute_edge_distances(detections["boxes"], x_span, y_span)
        keep = edge_distances > -tolerance
        tile_detections.append({name: values[keep] for name, values in detections.items()})
        tile_edge_distances.append(edge_distances[keep])

    detections = {
        name: np.concatenate([tile[name] for tile in tile_detections])
        for name in tile_detections[0]
    }
    detection_counts = [len(distances) for distances in tile_edge_distances]
    tile_indices = np.repeat(np.arange(len(detection_counts)), detection_counts)
    keep = ~_find_duplicates(
        detections["boxes"], tile_indices, np.concatenate(tile_edge_distances), tolerance
    )
    order = np.flatnonzero(keep)[np.argsort(-detections["scores"][keep], kind="stable")]
    return {name: values[order] for name, values in detections.items()}


def _compute_spans(length: int, info: ModelInfo, tile_size: int | None) -> list[_TileSpan]:
    """Divide an image axis of `length` pixels into overlapping spans."""
    min_margin = info.largest_object * 3 // 4 + _CONTEXT_MARGIN
    aligned_margin = math.ceil(min_margin / _TILE_ALIGNMENT) * _TILE_ALIGNMENT
    margin = aligned_margin / info.scaling.scale
    step = (tile_size or max(_TILE_SIZE, 4 * aligned_margin)) / info.scaling.scale
    boundaries = [-np.inf, *np.arange(step, length - margin, step), np.inf]
    return [
        _TileSpan(round(max(0, start - margin)), round(min(length, stop + margin)), start, stop)
        for start, stop in pairwise(boundaries)
    ]


def _compute_box_centers(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def _compute_edge_distances(boxes: np.ndarray, x_span: _TileSpan, y_span: _TileSpan) -> np.ndarray:
    """Compute each box center's distance to the edge of the tile's interior; negative outside."""
    x, y = _compute_box_centers(boxes).T
    x_distances = np.minimum(x - x_span.interior_start, x_span.interior_stop - x)
    y_distances = np.minimum(y - y_span.interior_start, y_span.interior_stop - y)
    return np.minimum(x_distances, y_distances)


def _find_duplicates(
    boxes: np.ndarray, tile_indices: np.ndarray, edge_distances: np.ndarray, tolerance: float
) -> np.ndarray:
    """Flag, for each object that two tiles detect, the detection nearer to its tile's edge."""
    candidates = np.flatnonzero(edge_distances < 2 * tolerance)
    tree = KDTree(_compute_box_centers(boxes[candidates]))
    first, second = candidates[tree.query_pairs(2 * tolerance, output_type="ndarray")].T
    top_left = np.maximum(boxes[first, :2], boxes[second, :2])
    bottom_right = np.minimum(boxes[first, 2:], boxes[second, 2:])
    intersections = (bottom_right - top_left).clip(0).prod(axis=1)
    unions = _compute_box_areas(boxes[first]) + _compute_box_areas(boxes[second]) - intersections
    is_overlapping = intersections > _DUPLICATE_IOU_THRESHOLD * unions
    is_same_object = is_overlapping & (tile_indices[first] != tile_indices[second])
    nearer_to_edge = np.where(edge_distances[first] < edge_distances[second], first, second)
    is_duplicate = np.zeros(len(boxes), bool)
    is_duplicate[nearer_to_edge[is_same_object]] = True
    return is_duplicate
