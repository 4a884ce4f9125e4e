"""Conversion of an object with several disconnected pieces to single outlines."""

from collections.abc import Sequence

import cv2
import numpy as np

from keras_ese.common.validation import validate_choice
from keras_ese.shapes.geometry import Polygons

PIECE_MODES = ("join", "split", "largest", "dilate")

# Pieces below this fraction of the largest piece's area are dropped: a bridge to one would use
# more of the outline's points than its area justifies.
_MIN_PIECE_AREA_RATIO = 0.03
# Nearest-point searches consider at most this many points of each piece.
_MAX_SEARCH_POINTS = 256
# The number of raster cells along the longer side of the pieces' bounding box.
_DILATION_GRID_SIZE = 96
# In raster cells. The last radius exceeds half of the bounding box's diagonal.
_DILATION_RADII = 1.4 ** np.arange(14)


def merge_pieces(pieces: Sequence[np.ndarray], mode: str = "join") -> list[np.ndarray]:
    """Convert the pieces of one object to the outlines that represent it.

    Args:
        pieces: Polygons of shape `(point_count, 2)`.
        mode: `"join"` connects the pieces with zero-width bridges. `"split"` treats each piece as
            a separate object. `"largest"` keeps only the largest piece. `"dilate"` traces one
            outline around all pieces.

    Returns:
        One polygon per piece for `"split"`, and otherwise at most one polygon.

    Raises:
        ConfigError: If `mode` is not one of `PIECE_MODES`.
    """
    validate_choice("`pieces` mode", mode, PIECE_MODES)
    if len(pieces) < 2 or mode == "split":
        return list(pieces)
    polygons = Polygons.from_arrays(pieces).orient_clockwise()
    if mode == "dilate":
        return [_merge_by_dilation(polygons)]
    areas = polygons.compute_areas()
    order = np.argsort(-areas, kind="stable")
    is_large_enough = areas[order] >= _MIN_PIECE_AREA_RATIO * areas.max()
    outline, *smaller_pieces = polygons.take(order[is_large_enough])
    if mode == "join":
        for piece in smaller_pieces:
            outline = _merge_by_bridge(outline, piece)
    return [outline]


def _merge_by_bridge(outline: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """Splice `piece` into `outline` at their closest pair of points."""
    outline_stride = 1 + len(outline) // _MAX_SEARCH_POINTS
    piece_stride = 1 + len(piece) // _MAX_SEARCH_POINTS
    offsets = outline[::outline_stride, None] - piece[None, ::piece_stride]
    squared_distances = np.square(offsets).sum(axis=-1)
    row, column = np.unravel_index(squared_distances.argmin(), squared_distances.shape)
    outline_index, piece_index = row * outline_stride, column * piece_stride
    return np.concatenate(
        [
            outline[: outline_index + 1],
            piece[piece_index:],
            piece[: piece_index + 1],
            outline[outline_index:],
        ]
    )


def _merge_by_dilation(pieces: Polygons) -> np.ndarray:
    """Order the pieces' outer points along the contour of their dilation (ESE-Seg, figure 4)."""
    origin = pieces.points.min(axis=0)
    cell_size = max(np.ptp(pieces.points, axis=0).max(), 1e-6) / _DILATION_GRID_SIZE
    padding = _DILATION_GRID_SIZE
    raster_size = _DILATION_GRID_SIZE + 2 * padding
    background = np.ones((raster_size, raster_size), np.uint8)
    for piece in pieces:
        vertices = np.rint((piece - origin) / cell_size + padding).astype(np.int32)
        cv2.fillPoly(background, [vertices], 0)
    distances = cv2.distanceTransform(background, cv2.DIST_L2, 5)
    for radius in _DILATION_RADII:
        dilated_mask = (distances <= radius).view(np.uint8)
        contours, _ = cv2.findContours(dilated_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        if len(contours) == 1:
            break
    contour = (contours[0][:, 0] - padding) * cell_size
    points = pieces.resample(_MAX_SEARCH_POINTS).reshape(-1, 2)
    offsets = points - origin
    # The point p that is nearest to a contour point c maximizes c·p - |p|² / 2.
    nearest_indices = (contour @ offsets.T - np.square(offsets).sum(axis=1) / 2).argmax(axis=1)
    return points[nearest_indices[nearest_indices != np.roll(nearest_indices, 1)]]
