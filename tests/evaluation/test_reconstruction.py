import numpy as np
import pytest

from keras_ese.data import Dataset
from keras_ese.evaluation.reconstruction import (
    compute_mask_ious,
    reconstruct_cross_validated,
    sample_ground_truth_shapes,
)


def test_mask_iou_counts_hole_of_ground_truth_mask():
    ids = np.zeros((60, 80), np.uint8)
    ids[5:25, 5:25], ids[10:20, 10:20] = 1, 0  # The hole is a quarter of the square.
    ids[30:40, 5:15], ids[30:40, 25:35] = 2, 2
    ids[5:45, 50:70] = 3
    shapes = sample_ground_truth_shapes(Dataset.from_arrays([ids] * 2, [ids] * 2))
    outlines = reconstruct_cross_validated(shapes, num_coefficients=64, num_points=128)
    assert compute_mask_ious(shapes, outlines)[[0, 2]] == pytest.approx([0.75, 1], abs=0.01)
