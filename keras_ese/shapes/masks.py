"""Conversion between masks and polygons."""

import warnings
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

# A compressed COCO run-length encoded mask: `{"size": [height, width], "counts": bytes}`.
type Rle = dict[str, Any]


def trace_mask(mask: np.ndarray) -> list[np.ndarray]:
    """Trace the outer boundary of each 8-connected component of a mask, along pixel edges.

    A single pixel becomes a square of area 1. Holes, and components inside holes, are ignored.

    Args:
        mask: An array of shape `(height, width)`, whose nonzero values are foreground.

    Returns:
        One float64 polygon of shape `(point_count, 2)` per component.
    """
    # OpenCV traces pixel centers. After 2x upsampling, those are a quarter of a pixel from the
    # corners of the original pixels, and round to them.
    upsampled = np.asarray(mask, bool).view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    outlines = []
    for contour in contours:
        corners = (contour[:, 0] + 1) >> 1
        is_distinct = np.ones(len(corners), bool)
        is_distinct[1:] = (corners[1:] != corners[:-1]).any(axis=1)
        outlines.append(corners[is_distinct].astype(np.float64))
    return outlines


def rasterize_polygons(
    polygons: Sequence[np.ndarray] | np.ndarray, height: int, width: int
) -> list[Rle]:
    """Rasterize each `(point_count, 2)` polygon to an RLE mask, with pycocotools."""
    flat_polygons = [np.ravel(polygon).tolist() for polygon in polygons]
    return coco_mask.frPyObjects(flat_polygons, height, width) if flat_polygons else []


def decode_rles(rles: Sequence[Rle]) -> np.ndarray:
    """Decode one or more RLE masks of one size to a Boolean array `(count, height, width)`."""
    with warnings.catch_warnings():
        # pycocotools' array wrapper predates NumPy 2's `copy` keyword.
        warnings.simplefilter("ignore", DeprecationWarning)
        return coco_mask.decode(list(rles)).transpose(2, 0, 1).view(bool)
