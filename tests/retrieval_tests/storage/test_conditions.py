"""Tests of the translation of filters to SQL."""

import numpy as np
import pytest

from retrieval import Between, Filter


@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        (Filter(label="it's"), [0]),
        (Filter(label=["b", "c"]), [1, 2]),
        (Filter(label=[]), []),
        (Filter(source="x' OR 1 --"), [0, 1, 2]),
        (Filter(min_score=0.4, max_score=0.6), [1]),
        (Filter(min_area=150, max_area=500), [1]),
        (Filter(on_border=True), [0, 2]),
        (Filter(on_border=False, fields={'a."b': "é"}), [1]),
        (Filter(fields={"day": Between(2, 3), "ok": True}), [2]),
        (Filter(fields={"day": [1, np.int64(3)]}), [0, 2]),
        (Filter(fields={"missing": 1}), []),
    ],
)
def test_search_with_filter_returns_only_matching_shapes(
    index, generate_blobs, square, where, expected_rows
):
    ids = index.add(
        [square, square * 2 + 5, square * 3 + [30, 5]],
        "x' OR 1 --",
        labels=["it's", "b", "c"],
        scores=np.array([0.1, 0.5, 0.9]),
        fields={'a."b': "é", "day": np.arange(1, 4), "ok": [True, False, True]},
        image_size=(100, 60),
    )
    index.add(generate_blobs(200))
    matches = index.search(generate_blobs(1)[0], 5, where=where)
    assert sorted(match.id for match in matches) == [ids[row] for row in expected_rows]


def test_filter_with_none_matches_stored_none(index, square):
    index.add([square] * 3, labels=["a", None, "None"], fields={"well": [None, "B1", "C1"]})
    assert [shape.id for shape in index.shapes(Filter(fields={"well": None}))] == [1]
    assert [shape.id for shape in index.shapes(Filter(fields={"well": [None, "C1"]}))] == [1, 3]
    assert [shape.id for shape in index.shapes(Filter(label=[None]))] == [2]
