"""Tests of the validation of input shapes and their attributes."""

import numpy as np
import pytest

from keras_ese.errors import ConfigError, ShapeError

UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float)


@pytest.mark.parametrize(
    "polygon",
    [
        pytest.param([[0, 0], [1, 1]], id="two_points"),
        pytest.param([[0, 0], [1, 1], [2, 2]], id="collinear"),
        pytest.param([[3, 3]] * 4, id="repeated_point"),
        pytest.param(UNIT_SQUARE * np.nan, id="nan"),
        pytest.param(UNIT_SQUARE * 1e21, id="out_of_range"),
        pytest.param(None, id="none"),
    ],
)
def test_invalid_polygon_raises_and_leaves_index_unchanged(index, square, bracket, polygon):
    index.add([square], "source")
    with pytest.raises(ShapeError, match=r"Polygon 1|no coordinate"):
        index.add([bracket, polygon], "source")
    with pytest.raises(ShapeError, match=r"Polygon 0|no coordinate"):
        index.search(polygon)
    assert [shape.id for shape in index.shapes()] == [1]


def test_add_with_zero_area_instance_keeps_other_instances(index, generate_blobs, make_instances):
    instances = make_instances(generate_blobs(3))
    instances.polygons[1, :, 0] = 0
    index.add(instances, fields={"row": [0, 1, 2]})
    assert [shape.fields["row"] for shape in index.shapes()] == [0, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [("labels", ["a", "b"]), ("fields", {"x": np.nan}), ("fields", {"x": object()})],
)
def test_add_with_invalid_attribute_raises_config_error(index, square, name, value):
    with pytest.raises(ConfigError, match=name):
        index.add([square], **{name: value})


@pytest.mark.parametrize(
    "vectors",
    [np.zeros((1, 5)), np.zeros((2, 128)), np.zeros(128), [[np.nan] * 128], [[1e6] * 128], "text"],
    ids=["dimensions", "rows", "rank", "nan", "overflow", "text"],
)
def test_add_with_invalid_vectors_raises_and_leaves_index_unchanged(index, square, vectors):
    index.add([square], "source")
    with pytest.raises(ConfigError, match="vectors"):
        index.add([square], "source", vectors=vectors)
    assert [match.id for match in index.search(square)] == [1]
