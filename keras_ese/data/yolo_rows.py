"""Inference of what the rows of YOLO label files contain besides a polygon."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_ese.errors import DataError

# The tolerance for comparing a box with points, in normalized coordinates.
_BOX_TOLERANCE = 0.005
_MIN_POSE_ROW_COUNT = 3


class RowLayout(NamedTuple):
    """The extra values in the rows of a dataset.

    Attributes:
        has_boxes: Whether a polygon may be preceded by its box.
        has_scores: Whether a score follows the coordinates.
        has_track_ids: Whether a track ID ends the row.
    """

    has_boxes: bool
    has_scores: bool
    has_track_ids: bool

    def extract_coordinates(self, values: np.ndarray) -> np.ndarray:
        """Remove the extra values from a row, which excludes the class index."""
        if self.has_track_ids:
            values = values[:-1]
        if self.has_scores and len(values) % 2:
            values = values[:-1]
        return values[4:] if self.has_boxes and _starts_with_own_box(values) else values


def infer_row_layout(rows: list[np.ndarray], dataset_path: Path) -> RowLayout:
    """Infer the layout from a sample of `rows`, which exclude the class index.

    Raises:
        DataError: If the rows are pose annotations.
    """
    rows = [row for row in rows if len(row) >= 4 and np.isfinite(row).all()]
    last_values = np.array([row[-1] for row in rows])
    has_track_ids = bool(
        ((last_values % 1 == 0) & (last_values >= 1)).all()
        and (last_values > 1).any()
        and all(row[:-1].max() <= 1 for row in rows)
    )
    has_scores = all((len(row) - has_track_ids) % 2 for row in rows)
    layout = RowLayout(False, has_scores, has_track_ids)
    box_count = sum(_starts_with_own_box(layout.extract_coordinates(row)) for row in rows)
    has_boxes = 2 * box_count > sum(len(row) >= 10 for row in rows)
    if not has_boxes and _are_pose_rows(rows):
        raise DataError(
            f"{dataset_path}: each YOLO row is a box followed by pose keypoints, not an outline. "
            "Export the dataset for segmentation."
        )
    return layout._replace(has_boxes=has_boxes)


def _starts_with_own_box(values: np.ndarray) -> bool:
    """Test whether the first four values are the center and size of the remaining points."""
    if len(values) < 10 or len(values) % 2:
        return False
    points = values[4:].reshape(-1, 2)
    minimum, maximum = points.min(axis=0), points.max(axis=0)
    box = np.concatenate([(minimum + maximum) / 2, maximum - minimum])
    return bool(np.abs(box - values[:4]).max() <= _BOX_TOLERANCE)


def _are_pose_rows(rows: list[np.ndarray]) -> bool:
    """Test whether all rows are a box and the same number of keypoints."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 7:
        return False
    table = np.array(rows)
    centers, sizes, keypoints = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    if keypoints.shape[1] % 3 == 0:
        visibilities = keypoints[:, 2::3]
        if np.isin(visibilities, (0, 1, 2)).all() and (visibilities == 2).any():
            return True
    if keypoints.shape[1] % 2 or len(rows) < _MIN_POSE_ROW_COUNT:
        return False
    points = keypoints.reshape(len(rows), -1, 2)
    half_sizes = sizes / 2 + _BOX_TOLERANCE
    is_inside = (np.abs(points - centers) <= half_sizes).all(axis=2) | ~points.any(axis=2)
    # In a polygon, `sizes` is the second vertex, which is as near to the first as the others are.
    is_size_outside = (np.abs(sizes - centers) > half_sizes).any(axis=2)
    return bool(is_inside.mean() > 0.95 and is_size_outside.mean() > 0.5)
