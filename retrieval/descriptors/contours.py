"""Contours: polygons as complex arrays, normalized for position, scale and vertex count.

Stored descriptor vectors depend on this resampling, so it is independent of `Polygons.resample`.
"""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from keras_ese.errors import ShapeError
from keras_ese.shapes.geometry import Polygons

CONTOUR_POINT_COUNT = 128
_OVERSAMPLED_POINT_COUNT = 2 * CONTOUR_POINT_COUNT
# Outlines are stored as float32, which cannot represent consecutive integers above this value.
_MAX_COORDINATE = 2**24
# A polygon is degenerate if `area / perimeter**2` does not exceed this value.
_MIN_AREA_RATIO = 1e-9
# The standard deviation of the smoothing along a contour, in oversampled points. It removes the
# staircase of a traced mask, which would make a diagonal edge longer than an axis-aligned one.
_SMOOTHING_SIGMA = 1.4


def compute_areas(polygons: Polygons) -> np.ndarray:
    """Compute polygon areas, with exactly 0 for a polygon that is a point or a line.

    Returns:
        The areas in square pixels, of shape `(count,)`.

    Raises:
        ShapeError: If the magnitude of a coordinate exceeds `2**24`.
    """
    if len(polygons) and (max_coordinate := np.abs(polygons.points).max()) > _MAX_COORDINATE:
        raise ShapeError(
            f"Polygons must be in pixels, and no coordinate may exceed {_MAX_COORDINATE:,} in "
            f"magnitude. Received a magnitude of {max_coordinate:g}."
        )
    first_points = polygons.points[polygons.starts].repeat(polygons.counts, axis=0)
    translated = Polygons(polygons.points - first_points, polygons.counts)
    areas = translated.compute_areas()
    return np.where(areas > _MIN_AREA_RATIO * translated.compute_perimeters() ** 2, areas, 0)


def compute_contours(polygons: Polygons) -> np.ndarray:
    """Smooth, resample and normalize polygons that have a positive area.

    Returns:
        A complex64 array of shape `(count, CONTOUR_POINT_COUNT)`. Each row has evenly spaced
        `x + iy` points in clockwise order, with mean 0 and mean squared magnitude 1.
    """
    points = polygons.points.astype(np.float64, order="C").view(np.complex128)[:, 0]
    points -= points[polygons.starts].repeat(polygons.counts)
    oversampled = _resample(points, polygons.counts, _OVERSAMPLED_POINT_COUNT, 0)
    oversampled -= oversampled.mean(axis=1, keepdims=True)
    oversampled /= np.abs(oversampled).max(axis=1, keepdims=True)
    smoothed_x = oversampled.real.astype(np.float32) @ _build_smoothing_matrix()
    smoothed_y = oversampled.imag.astype(np.float32) @ _build_smoothing_matrix()
    smoothed = smoothed_x + 1j * smoothed_y
    # Starting at the point farthest from the center makes the samples independent of the first
    # vertex and of the winding direction.
    start_indices = find_peaks(compute_squared_magnitude(smoothed)) % _OVERSAMPLED_POINT_COUNT
    point_counts = np.full(len(smoothed), _OVERSAMPLED_POINT_COUNT)
    contours = _resample(smoothed.ravel(), point_counts, CONTOUR_POINT_COUNT, start_indices)
    contours = contours.astype(np.complex64)
    is_counterclockwise = (contours.conj() * get_next_points(contours)).imag.sum(axis=1) < 0
    contours[is_counterclockwise] = contours[is_counterclockwise, ::-1]
    contours -= contours.mean(axis=1, keepdims=True)
    return contours / np.sqrt(compute_squared_magnitude(contours).mean(axis=1, keepdims=True))


def compute_squared_magnitude(values: np.ndarray) -> np.ndarray:
    """Compute the element-wise squared magnitude of a complex array."""
    return np.square(values.real) + np.square(values.imag)


def get_next_points(contours: np.ndarray) -> np.ndarray:
    """Return the cyclic successor of each point of `(count, point_count)` contours."""
    return np.concatenate([contours[:, 1:], contours[:, :1]], axis=1)


def find_peaks(signals: np.ndarray) -> np.ndarray:
    """Find the maximum of each periodic signal by parabolic interpolation.

    Args:
        signals: A real array of shape `(count, length)`.

    Returns:
        Fractional indices of shape `(count,)`, from -0.5 to `length - 0.5`.
    """
    peak_indices = signals.argmax(axis=1)
    window_indices = np.add.outer([-1, 0, 1], peak_indices) % signals.shape[1]
    left, peak, right = signals[np.arange(len(signals)), window_indices]
    return peak_indices + (right - left) / (2 * (peak - left) + 2 * (peak - right) + 1e-12)


def _resample(
    points: np.ndarray, point_counts: np.ndarray, sample_count: int, start_indices: np.ndarray | int
) -> np.ndarray:
    """Sample each polygon uniformly by arc length, from its fractional vertex `start_indices`."""
    end_indices = np.cumsum(point_counts)
    closed_points = np.insert(points, end_indices, points[end_indices - point_counts])
    last_indices = end_indices + np.arange(len(point_counts))
    first_indices = last_indices - point_counts
    edge_lengths = np.zeros(len(closed_points))
    edge_lengths[:-1] = np.abs(closed_points[1:] - closed_points[:-1])
    edge_lengths[last_indices] = 0
    edge_lengths /= np.add.reduceat(edge_lengths, first_indices).repeat(point_counts + 1)
    # Polygon i covers the interval [2i, 2i + 1] of one axis, so one interpolation samples all.
    edge_lengths[last_indices] = 1
    vertex_positions = np.cumsum(edge_lengths) - edge_lengths
    start_edges = first_indices + np.int64(start_indices)
    start_positions = vertex_positions[start_edges] + start_indices % 1 * edge_lengths[start_edges]
    sample_positions = start_positions[:, None] + np.arange(sample_count) / sample_count
    sample_positions -= sample_positions > vertex_positions[last_indices, None]
    return np.interp(sample_positions, vertex_positions, closed_points)


@cache
def _build_smoothing_matrix() -> np.ndarray:
    """Build the matrix of a circular Gaussian filter."""
    indices = np.arange(_OVERSAMPLED_POINT_COUNT)
    offsets = np.abs(indices[:, None] - indices)
    circular_offsets = np.minimum(offsets, _OVERSAMPLED_POINT_COUNT - offsets)
    weights = np.exp(-0.5 * (circular_offsets / _SMOOTHING_SIGMA) ** 2).round(7)
    return (weights / weights.sum(axis=0)).astype(np.float32)


def find_smallest_polygon_at(
    polygons: Sequence[np.ndarray] | np.ndarray, x: float, y: float
) -> int:
    """Return the index of the smallest polygon that contains the point `(x, y)`.

    Raises:
        ShapeError: If no polygon contains the point.
    """
    candidates = []
    for index, polygon in enumerate(polygons):
        points = np.asarray(polygon, np.float32)
        if cv2.pointPolygonTest(points, (float(x), float(y)), measureDist=False) >= 0:
            candidates.append((cv2.contourArea(points), index))
    if not candidates:
        raise ShapeError(f"There is no object at x={x:g}, y={y:g}.")
    _, smallest_index = min(candidates)
    return smallest_index
