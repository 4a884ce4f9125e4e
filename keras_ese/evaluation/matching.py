"""One-to-one matching of predictions to ground truth, and StarDist's accuracy metric.

Reference: Schmidt et al., "Cell Detection with Star-convex Polygons", MICCAI 2018.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from scipy.optimize import linear_sum_assignment

from keras_ese.data.sample import IGNORE_LABEL
from keras_ese.shapes.masks import Rle


class Masks(NamedTuple):
    """The predicted or the ground-truth instances of one image.

    Attributes:
        rles: One COCO run-length encoding per instance.
        labels: `(count,)` class indices.
        is_crowd: `(count,)` Booleans. All false for predictions.
        scores: `(count,)` confidence scores. All 1 for ground truth.
    """

    rles: list[Rle]
    labels: np.ndarray
    is_crowd: np.ndarray
    scores: np.ndarray


class IouMatrix(NamedTuple):
    """The overlaps of one image's predictions with its ground truth.

    Attributes:
        ious: `(prediction_count, ground_truth_count)` mask IoUs, without the crowd regions. The
            IoU of two instances of different classes is 0.
        crowd_overlaps: For each prediction, the largest fraction of its area that is inside one
            crowd region of its class or one ignore region.
        scores: The score of each prediction.
    """

    ious: np.ndarray
    crowd_overlaps: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_masks(cls, predictions: Masks, ground_truth: Masks) -> IouMatrix:
        """Compute the overlap of every prediction with every ground-truth instance."""
        is_crowd = ground_truth.is_crowd
        ious = np.zeros((len(predictions.rles), len(ground_truth.rles)))
        if ious.size:
            ious = coco_mask.iou(predictions.rles, ground_truth.rles, is_crowd.astype(np.uint8))
            is_same_class = predictions.labels[:, None] == ground_truth.labels
            ious *= is_same_class | (ground_truth.labels == IGNORE_LABEL)
        return cls(ious[:, ~is_crowd], ious[:, is_crowd].max(axis=1, initial=0), predictions.scores)

    def find_matches(self, min_score: float, min_iou: float) -> tuple[np.ndarray, np.ndarray]:
        """Find a maximum one-to-one matching among the pairs that reach both thresholds.

        Returns:
            The row and the column in `ious` of each matched pair, as two arrays.
        """
        is_candidate = (self.ious >= min_iou) & (self.scores >= min_score)[:, None]
        rows, columns = np.nonzero(is_candidate)
        if len(set(rows)) == len(set(columns)) == len(rows):
            return rows, columns
        # The constant term maximizes the number of matches. The IoU term only breaks ties.
        weights = is_candidate * (len(is_candidate) + self.ious)
        rows, columns = linear_sum_assignment(weights, maximize=True)
        is_match = is_candidate[rows, columns]
        return rows[is_match], columns[is_match]

    def count_matches(self, min_score: float, min_iou: float) -> tuple[int, int]:
        """Return TP and TP + FP + FN. An unmatched prediction in a crowd region is ignored."""
        matched_rows, _ = self.find_matches(min_score, min_iou)
        is_false_positive = (self.scores >= min_score) & (self.crowd_overlaps < min_iou)
        is_false_positive[matched_rows] = False
        return len(matched_rows), self.ious.shape[1] + int(is_false_positive.sum())


def compute_accuracy(
    iou_matrices: Sequence[IouMatrix], min_score: float, min_iou: float
) -> tuple[float, float]:
    """Compute TP / (TP + FP + FN).

    Args:
        iou_matrices: One matrix per image.
        min_score: Predictions with a lower score are ignored.
        min_iou: The minimum IoU of a true positive.

    Returns:
        The accuracy of the counts pooled over all images, and the mean accuracy of the images that
        have at least one prediction or ground-truth instance.
    """
    counts = np.array([matrix.count_matches(min_score, min_iou) for matrix in iou_matrices])
    true_positives, totals = counts[counts[:, 1] > 0].T
    if not len(totals):
        return 0.0, 0.0
    return float(true_positives.sum() / totals.sum()), float((true_positives / totals).mean())


def find_best_threshold(iou_matrices: Sequence[IouMatrix]) -> float | None:
    """Find the score threshold that maximizes the accuracy at IoU 0.5 and 0.7.

    Returns:
        The threshold, or `None` if no threshold gives a true positive.
    """
    thresholds = np.arange(0.06, 0.9, 0.02)
    accuracy_sums = np.array(
        [
            sum(sum(compute_accuracy(iou_matrices, threshold, iou)) for iou in (0.5, 0.7))
            for threshold in thresholds
        ]
    )
    if not accuracy_sums.any():
        return None
    # The curve is noisy on a small validation set, so take the center of its smoothed maximum.
    smoothed = np.convolve(np.pad(accuracy_sums, 2, "edge"), [1, 2, 3, 2, 1], "valid")
    best_indices = np.flatnonzero(smoothed >= smoothed.max() - 1e-9)
    return round(float(thresholds[best_indices[len(best_indices) // 2]]), 2)
