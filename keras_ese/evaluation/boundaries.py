"""Distances between predicted outlines and the ground-truth boundaries that they match."""

from collections.abc import Sequence

import numpy as np
import shapely

_SAMPLE_COUNT = 32


def compute_boundary_distances(
    outlines: np.ndarray, ground_truth_pieces: Sequence[Sequence[np.ndarray]]
) -> np.ndarray:
    """Measure the distance from each outline to its ground-truth boundary, in both directions.

    Args:
        outlines: `(count, points, 2)` predicted polygons.
        ground_truth_pieces: For each outline, the `(points, 2)` polygons of the matched instance.

    Returns:
        `(count, 64)` distances in pixels: from 32 evenly spaced points on the outline to the
        ground-truth boundary, then from 32 points on that boundary to the outline.
    """
    if not len(outlines):
        return np.empty((0, 2 * _SAMPLE_COUNT))
    predicted = shapely.linestrings(np.concatenate([outlines, outlines[:, :1]], axis=1))
    ground_truth = np.array(
        [
            shapely.MultiLineString([np.vstack([piece, piece[:1]]) for piece in pieces])
            for pieces in ground_truth_pieces
        ]
    )
    return np.hstack(
        [_sample_distances(predicted, ground_truth), _sample_distances(ground_truth, predicted)]
    )


def _sample_distances(source_lines: np.ndarray, target_lines: np.ndarray) -> np.ndarray:
    """Return the distances from evenly spaced points on each source line to its target line."""
    fractions = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    points = shapely.line_interpolate_point(source_lines[:, None], fractions, normalized=True)
    return shapely.distance(points, target_lines[:, None])
