"""Tests of the supported query types."""

import numpy as np
import pytest
from PIL import Image

from keras_ese.errors import ShapeError, ShapeIndexError


def test_search_many_with_each_query_type_returns_same_match(
    index, generate_blobs, square, bracket, tmp_path
):
    mask = np.zeros((80, 50), bool)
    mask[10:70, 10:20] = mask[60:70, 10:40] = True
    Image.fromarray(~mask).save(tmp_path / "mask.png")
    index.add(generate_blobs(20))
    _, bracket_id = index.add([square * 9, bracket + 10], "scene")
    queries = [bracket, bracket.tolist(), bracket_id, index.at("scene", 12, 30), mask]
    results = index.search_many([*queries, tmp_path / "mask.png"], 1)
    assert [[match.id for match in matches] for matches in results] == [[bracket_id]] * 6


def test_at_returns_containing_shape_or_raises(index, square, bracket):
    square_id, _ = index.add([square * 9, bracket + 10], "scene")
    assert index.at("scene", 80, 80).id == square_id
    with pytest.raises(ShapeError, match="no object at"):
        index.at("scene", 95, 5)


def test_search_with_several_instances_raises_shape_error(index, generate_blobs, make_instances):
    with pytest.raises(ShapeError, match="one object"):
        index.search(make_instances(generate_blobs(2)))


def test_search_with_unknown_id_raises_index_error(index):
    with pytest.raises(ShapeIndexError, match="no shape with id"):
        index.search(10**30)
