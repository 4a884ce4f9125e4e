"""Alignment of a query polygon with target polygons."""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import rasterize_polygons
from retrieval.descriptors.contours import (
    CONTOUR_POINT_COUNT,
    compute_contours,
    compute_squared_magnitude,
    find_peaks,
)

# The mirrored query must have a lower residual by these margins. Otherwise, noise would decide
# whether a symmetric shape is reported as mirrored.
_MIRROR_RELATIVE_MARGIN = 0.05
_MIRROR_ABSOLUTE_MARGIN = 0.005
# For the IoU, each polygon is scaled to an area of `_NORMALIZED_SIZE**2` pixels, and rasterized at
# the center of a square canvas.
_NORMALIZED_SIZE = 64
_CANVAS_SIZE = 4096


class Alignment(NamedTuple):
    """The transforms that best map a query onto its targets. Arrays have shape `(count,)`.

    Attributes:
        residuals: The root-mean-square distance between the aligned, normalized contours.
        angles: The clockwise rotation of the query, in degrees.
        mirrored: Whether the query is flipped horizontally before the rotation.
    """

    residuals: np.ndarray
    angles: np.ndarray
    mirrored: np.ndarray


def align_polygons(query: np.ndarray, targets: list[np.ndarray]) -> Alignment:
    """Find the reflection and rotation that best map `query` onto each of `targets`.

    This is Procrustes alignment, over all cyclic shifts of the start point.

    Args:
        query: A polygon of shape `(point_count, 2)`.
        targets: Polygons with any number of points each.
    """
    contours = compute_contours(Polygons.from_arrays([query, *targets]))
    query_contour, target_contours = contours[0], contours[1:]
    # Axis 0 has the original query, then the mirrored query.
    query_variants = np.stack([query_contour, -query_contour[::-1].conj()])
    query_spectra = np.fft.fft(query_variants).astype(np.complex128).conj()
    cross_spectra = np.fft.fft(target_contours) * query_spectra[:, None] / CONTOUR_POINT_COUNT
    # Interpolate the best shift between samples, then evaluate the correlation there exactly.
    correlation_power = compute_squared_magnitude(np.fft.ifft(cross_spectra))
    shifts = find_peaks(correlation_power.reshape(-1, CONTOUR_POINT_COUNT))
    shifts = shifts.reshape(2, len(targets), 1)
    exponents = 2j * np.pi * np.fft.fftfreq(CONTOUR_POINT_COUNT) * shifts
    correlations = (cross_spectra * np.exp(exponents)).mean(axis=-1)
    residuals = np.sqrt(np.maximum(2 - 2 * np.abs(correlations), 0))
    mirrored = residuals[1] * (1 + _MIRROR_RELATIVE_MARGIN) + _MIRROR_ABSOLUTE_MARGIN < residuals[0]
    angles = np.angle(np.where(mirrored, correlations[1], correlations[0]), deg=True)
    return Alignment(np.where(mirrored, residuals[1], residuals[0]), angles, mirrored)


def compute_normalized_ious(query: np.ndarray, targets: list[np.ndarray]) -> np.ndarray:
    """Compute the mask IoU of `query` with each of `targets`, at equal centroids and areas.

    Args:
        query: A polygon of shape `(point_count, 2)`.
        targets: One or more polygons with any number of points each.

    Returns:
        An array of shape `(len(targets),)`.
    """
    polygons = Polygons.from_arrays([query, *targets])
    scales = np.sqrt(polygons.compute_areas())[:, None] / _NORMALIZED_SIZE
    points = polygons.normalize(polygons.compute_centroids(), scales).points + _CANVAS_SIZE / 2
    normalized = Polygons(points.clip(0, _CANVAS_SIZE), polygons.counts)
    query_rle, *target_rles = rasterize_polygons(list(normalized), _CANVAS_SIZE, _CANVAS_SIZE)
    return coco_mask.iou(target_rles, [query_rle], [0])[:, 0]
