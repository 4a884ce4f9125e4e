"""Tests of the ranking and alignment of matches."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_ese.errors import ConfigError, ShapeError
from keras_ese.shapes.geometry import Polygons
from retrieval import ShapeIndex


def get_ids(matches):
    return [match.id for match in matches]


@pytest.fixture(scope="module")
def index_with_1000_shapes(tmp_path_factory, generate_blobs):
    with ShapeIndex(tmp_path_factory.mktemp("index")) as index:
        index.add(generate_blobs(1000))
        yield index


@given(st.integers(1, 1000), st.floats(-180, 180), st.floats(0.01, 100), st.booleans())
def test_search_with_transformed_shape_returns_original_and_transform(
    index_with_1000_shapes, transform_polygon, shape_id, angle, scale, mirror
):
    query = transform_polygon(index_with_1000_shapes.get(shape_id).polygon, angle, scale, mirror)
    [match] = index_with_1000_shapes.search(query, 1)
    assert (match.id, match.mirrored) == (shape_id, mirror)
    assert (match.angle - (angle if mirror else -angle) + 180) % 360 == pytest.approx(180, abs=1)
    assert match.size_ratio == pytest.approx(1 / scale, rel=0.01)


def test_search_on_exact_index_equals_brute_force(index_with_1000_shapes):
    ids, vectors = index_with_1000_shapes.vectors()
    distances = np.linalg.norm(vectors - vectors[7], axis=1)
    matches = index_with_1000_shapes.search(8, 30)
    assert get_ids(matches) == list(ids[distances.argsort()[:30]])
    expected_distances = np.sort(distances)[:30]
    assert [match.distance for match in matches] == pytest.approx(expected_distances, abs=1e-3)


def test_search_with_rerank_returns_more_shapes_of_interpolated_chain(index, generate_blobs):
    start, end, distractor = generate_blobs(3, seed=4)
    fractions = np.linspace(0, 1, 25)[:, None, None]
    index.add(start + fractions * (end - start), labels="chain")
    distractors = generate_blobs(200, seed=5, roughness=0.1) * 0.5 + (start + distractor) / 2
    index.add(distractors, labels="distractor")
    query = start + 0.01 * (end - start)
    default_labels = [match.label for match in index.search(query, 25, rerank=False)]
    reranked_labels = [match.label for match in index.search(query, 25, rerank=True)]
    assert reranked_labels.count("chain") > default_labels.count("chain")


@pytest.mark.parametrize("rerank", [False, True])
def test_search_with_max_distance_omits_farther_shapes(
    index_with_1000_shapes, transform_polygon, bracket, rerank
):
    options = {"max_distance": 0.15, "rerank": rerank}
    assert index_with_1000_shapes.search(bracket, **options) == []
    query = transform_polygon(index_with_1000_shapes.get(5).polygon, 30)
    assert get_ids(index_with_1000_shapes.search(query, **options)) == [5]


@pytest.mark.parametrize("rerank", [False, True])
def test_search_with_k_above_size_returns_all_shapes_sorted(
    index_with_1000_shapes, bracket, rerank
):
    matches = index_with_1000_shapes.search(bracket, 2000, rerank=rerank)
    distances = [match.distance for match in matches]
    assert len(distances) == 1000 and distances == sorted(distances)


@pytest.mark.parametrize("descriptor", ["invariant", "coefficients"])
def test_search_among_near_duplicates_returns_stored_query_first(
    tmp_path, generate_blobs, make_instances, descriptor
):
    instances = make_instances(generate_blobs(2000, roughness=0.02))
    with ShapeIndex(tmp_path, descriptor, instances.codec) as index:
        index.add(replace(instances[:20], polygons=instances.polygons[:20] + 8), "shifted copies")
        ids = index.add(instances, "photo.jpg")
        assert [index.search(polygon, 1)[0].id for polygon in instances.polygons[:20]] == ids[:20]
        results = index.search_many(instances[:20], 1, rerank=True)
        assert [matches[0].id for matches in results] == ids[:20]
        match = index.search(instances[1])[0]
    assert (match.source, match.label, match.distance) == ("photo.jpg", "b", 0)
    assert match.score == pytest.approx(instances.scores[1])
    np.testing.assert_array_equal(match.polygon, instances.polygons[1])


@pytest.mark.parametrize("rerank", [False, True])
def test_search_on_empty_index_returns_no_matches(index, square, rerank):
    assert index.add([], "empty") == [] == index.search(square, rerank=rerank)


@pytest.mark.parametrize("rerank", [False, True])
def test_search_with_k_above_limit_succeeds_on_small_index(index, square, bracket, rerank):
    index.add([square])
    assert get_ids(index.search(bracket, 10**9, rerank=rerank)) == [1]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=3, max_size=9))
def test_search_with_arbitrary_polygon_is_finite_or_rejects_zero_area(
    index_with_1000_shapes, points
):
    if not Polygons.from_arrays([points]).compute_areas()[0]:
        with pytest.raises(ShapeError, match="no area"):
            index_with_1000_shapes.search(points)
        return
    matches = index_with_1000_shapes.search(points)
    assert all(np.isfinite([match.distance, match.angle]).all() for match in matches)


@pytest.mark.parametrize(
    ("name", "value"), [("k", 0), ("k", 1.5), ("max_distance", np.nan), ("pixel_size", 0)]
)
def test_search_with_invalid_option_raises_config_error(index, square, name, value):
    with pytest.raises(ConfigError, match=f"{name}={value}"):
        index.search(square, **{name: value})
