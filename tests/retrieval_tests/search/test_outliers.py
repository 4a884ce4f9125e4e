"""Tests of outlier detection."""

import numpy as np
import pytest


def test_outliers_on_empty_index_is_empty(index):
    assert index.outliers() == []


def test_outliers_with_sampling_equal_brute_force(index, generate_blobs, bracket, monkeypatch):
    monkeypatch.setattr("retrieval.search.outliers._SAMPLE_SIZE", 200)
    index.add(generate_blobs(900, roughness=0.1))
    [bracket_id] = index.add([bracket])
    ids, vectors = index.vectors()
    expected_distances = np.array(
        [np.sort(np.linalg.norm(vectors - vector, axis=1))[1:6].mean() for vector in vectors]
    )
    shapes, distances = zip(*index.outliers(5), strict=True)
    assert [shape.id for shape in shapes] == list(ids[np.argsort(-expected_distances)[:5]])
    assert shapes[0].id == bracket_id
    assert distances == pytest.approx(np.sort(expected_distances)[::-1][:5])
