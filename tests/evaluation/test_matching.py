from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial import KDTree

import keras_ese as ese
from keras_ese.evaluation.matching import IouMatrix, Masks, compute_accuracy, find_best_threshold

BOXES = [(0, 0, 20, 20), (50, 50, 70, 70), (90, 90, 99, 99)]


def test_accuracy_returns_pooled_and_per_image_mean(make_masks):
    matrices = [
        IouMatrix.from_masks(make_masks(BOXES[:1]), make_masks(BOXES[:1])),
        IouMatrix.from_masks(make_masks(BOXES[:2], labels=[0, 1]), make_masks(BOXES)),
    ]
    assert compute_accuracy(matrices, 0, 0.5) == pytest.approx((2 / 5, (1 + 1 / 4) / 2))


def test_best_threshold_separates_true_from_false_positives(make_masks):
    predictions = make_masks(BOXES[:2], scores=[0.7, 0.45])
    matrix = IouMatrix.from_masks(predictions, make_masks(BOXES[:1]))
    assert 0.45 < find_best_threshold([matrix]) < 0.7


def test_best_threshold_without_true_positives_is_none(make_masks):
    predictions = make_masks(BOXES[:2], scores=[0.7, 0.45])
    assert find_best_threshold([IouMatrix.from_masks(predictions, make_masks(BOXES[2:]))]) is None


@given(arrays(float, (4, 4), elements=st.floats(0, 1)))
def test_match_count_equals_brute_force_maximum(ious):
    expected = max((ious[range(4), order] >= 0.5).sum() for order in permutations(range(4)))
    matrix = IouMatrix(ious, np.zeros(4), np.ones(4))
    assert matrix.count_matches(0, 0.5) == (expected, 8 - expected)


def draw_voronoi_cells(centers):
    """Return a 90 x 90 label image of Voronoi cells, each limited to a radius of 10 pixels."""
    distances, nearest_indices = KDTree(centers).query(np.indices((90, 90)).reshape(2, -1).T)
    return np.where(distances < 10, nearest_indices + 1, 0).reshape(90, 90)


@pytest.mark.parametrize("min_iou", [0.3, 0.5, 0.7])
def test_accuracy_matches_stardist(min_iou):
    from stardist.matching import matching_dataset

    rng = np.random.default_rng(0)
    ground_truth_images, predicted_images, matrices = [], [], []
    for count in (3, 12, 40):
        centers = rng.uniform(0, 90, (count, 2))
        ground_truth_images.append(draw_voronoi_cells(centers))
        predicted_images.append(draw_voronoi_cells((centers + rng.normal(0, 3, centers.shape))[1:]))
        label_images = [ground_truth_images[-1], predicted_images[-1]]
        ground_truth, predictions = (
            Masks(sample.rles(), sample.labels, sample.crowd, np.ones(len(sample.labels)))
            for sample in ese.Dataset.from_arrays(label_images, label_images)
        )
        matrices.append(IouMatrix.from_masks(predictions, ground_truth))
    expected = [
        matching_dataset(
            ground_truth_images, predicted_images, min_iou, by_image=by_image, show_progress=False
        ).accuracy
        for by_image in (False, True)
    ]
    assert 0 < expected[0] < 1
    assert compute_accuracy(matrices, 0, min_iou) == pytest.approx(expected)
