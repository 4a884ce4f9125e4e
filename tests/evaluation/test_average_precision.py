import numpy as np
import pytest
from pycocotools.cocoeval import COCOeval

from keras_ese.evaluation import average_precision
from keras_ese.evaluation.average_precision import compute_precisions, compute_voc_map
from keras_ese.evaluation.matching import IouMatrix, compute_accuracy

GRID_BOXES = [(x, y, x + 5, y + 5) for x in range(0, 200, 10) for y in range(0, 200, 10)]


def test_ap_of_one_detection_is_fraction_of_iou_thresholds_reached(make_masks):
    predictions, ground_truth = make_masks([(0, 0, 100, 72)]), make_masks([(0, 0, 100, 100)])
    precisions = compute_precisions([predictions], [ground_truth], class_count=2)
    assert precisions.mean() == pytest.approx(0.5)  # The thresholds from 0.50 to 0.70.
    assert precisions.mask[:, 1].all()


def test_ap_without_detections_is_zero(make_masks):
    assert compute_precisions([make_masks([])], [make_masks(GRID_BOXES)], 1).mean() == 0


def test_ap_counts_more_than_100_detections_per_image(make_masks):
    images = [make_masks(GRID_BOXES), make_masks([])]
    assert compute_precisions(images, images, 1).mean() == pytest.approx(1)


def test_ap_and_accuracy_ignore_detections_in_crowd_regions(make_masks):
    ground_truth = make_masks([(0, 0, 20, 20), (100, 100, 200, 200)], is_crowd=[0, 1])
    predictions = make_masks([(120, 120, 140, 140), (0, 0, 20, 20)], scores=[0.9, 0.5])
    assert compute_precisions([predictions], [ground_truth], 1).mean() == pytest.approx(1)
    assert compute_accuracy([IouMatrix.from_masks(predictions, ground_truth)], 0, 0.5) == (1, 1)


def test_voc_map_is_area_under_precision_envelope(make_masks):
    first_box, crowd_box = (0, 0, 10, 10), (100, 100, 200, 200)
    ground_truth = make_masks(
        [first_box, (20, 0, 30, 10), (40, 0, 50, 10), crowd_box], is_crowd=[0, 0, 0, 1]
    )
    # An exact match, a detection in the crowd region, a duplicate, and a match with IoU 0.6.
    predictions = make_masks(
        [first_box, (110, 110, 120, 120), first_box, (20, 0, 30, 6)], scores=[0.9, 0.85, 0.8, 0.7]
    )

    def compute_map(predictions, min_iou):
        matrix = IouMatrix.from_masks(predictions, ground_truth)
        return compute_voc_map([predictions], [ground_truth], [matrix], min_iou)

    assert compute_map(predictions, 0.5) == pytest.approx((1 + 2 / 3) / 3)
    assert compute_map(predictions, 0.7) == pytest.approx(1 / 3)
    assert compute_map(make_masks([]), 0.5) == 0


@pytest.mark.parametrize("iou_type", ["segm", "bbox"])
@pytest.mark.parametrize("seed", range(5))
def test_sparse_matching_equals_pycocotools(make_masks, monkeypatch, iou_type, seed):
    rng = np.random.default_rng(seed)

    def make_random_masks(count, crowd_probability):
        corners = rng.integers(0, 8, (count, 2))
        return make_masks(
            np.hstack([corners, corners + rng.integers(12, 18, (count, 2))]).tolist(),
            labels=rng.integers(0, 2, count).tolist(),
            is_crowd=(rng.random(count) < crowd_probability).tolist(),
            scores=rng.random(count).round(1).tolist(),
        )

    predictions = [make_random_masks(count, 0) for count in (30, 0, 4, 9)]
    ground_truth = [make_random_masks(count, 0.2) for count in (12, 3, 0, 20)]
    actual = compute_precisions(predictions, ground_truth, 3, iou_type)
    monkeypatch.setattr(average_precision, "_SparseCocoEval", COCOeval)
    expected = compute_precisions(predictions, ground_truth, 3, iou_type)
    assert 0 < actual.mean() < 1
    np.testing.assert_array_equal(actual.filled(-1), expected.filled(-1))
