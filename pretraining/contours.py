"""Trace masks into outlines with a fixed number of points."""

import cv2
import numpy as np

MASK_SIZE = 96
POINT_COUNT = 128

_MIN_PIECE_AREA_RATIO = 0.05


def trace_outlines(masks: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Trace one outline for each mask. Separate pieces are joined by bridges of zero width.

    Args:
        masks: `(count, MASK_SIZE, MASK_SIZE)` non-empty Boolean masks, each spanning its box.
        boxes: `(count, 4)` corners.

    Returns:
        `(count, POINT_COUNT, 2)` points, in the coordinates of `boxes`.
    """
    outlines = np.empty((len(masks), POINT_COUNT, 2), np.float32)
    for index, mask in enumerate(masks):
        contours, _ = cv2.findContours(
            mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
        )
        largest, *pieces = sorted(contours, key=cv2.contourArea, reverse=True)
        points = largest[:, 0]
        for piece in pieces:
            if cv2.contourArea(piece) > _MIN_PIECE_AREA_RATIO * cv2.contourArea(largest):
                distances = np.square(points[::4, None] - piece[None, ::4, 0]).sum(axis=-1)
                row, column = 4 * np.array(np.unravel_index(distances.argmin(), distances.shape))
                parts = points[: row + 1], piece[column:, 0], piece[: column + 1, 0], points[row:]
                points = np.concatenate(parts)
        points = np.concatenate([points, points[:1]])
        arc_lengths = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
        positions = np.linspace(0, arc_lengths[-1], POINT_COUNT, endpoint=False)
        for axis in (0, 1):
            outlines[index, :, axis] = np.interp(positions, arc_lengths, points[:, axis])
    return boxes[:, None, :2] + outlines / (MASK_SIZE - 1) * (boxes[:, 2:] - boxes[:, :2])[:, None]
