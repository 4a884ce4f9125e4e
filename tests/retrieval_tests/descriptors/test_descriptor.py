"""Tests of the invariant and coefficients descriptors."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

import keras_ese as ese
from keras_ese.errors import ShapeIndexError
from keras_ese.shapes.geometry import Polygons
from retrieval import ShapeIndex, outline_of, read_silhouette


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize("option", ["size", "rotation", "mirroring"])
def test_sensitive_to_increases_distance_of_only_that_transform(
    tmp_path, generate_blobs, transform_polygon, bracket, option, rerank
):
    variants = {
        "same": transform_polygon(bracket),
        "size": transform_polygon(bracket, scale=2),
        "rotation": transform_polygon(bracket, angle=180),
        "mirroring": transform_polygon(bracket, mirror=True),
    }
    with ShapeIndex(tmp_path, sensitive_to=option) as index:
        index.add(generate_blobs(50))
        index.add(list(variants.values()), labels=list(variants))
        matches = index.search(bracket, 54, rerank=rerank)
    distances = {match.label: match.distance for match in matches}
    assert distances.pop(option) > 3 * max(distances[name] for name in variants if name != option)


def test_size_sensitive_descriptor_uses_pixel_size_of_each_source(tmp_path, bracket):
    with ShapeIndex(tmp_path, sensitive_to=["size"]) as index:
        index.add([bracket], "coarse", pixel_size=2)
        index.add([bracket * 4], "fine", pixel_size=0.25)
        first, second = index.search(bracket * 2, pixel_size=0.5)
        assert (first.source, first.size_ratio, first.area) == ("fine", 1, 800)
        assert (second.size_ratio, second.distance) == pytest.approx((2, np.log(2)), abs=0.01)
        assert index.search(second.id)[0].distance == 0


@pytest.mark.parametrize("basis", ["eigen", "chebyshev"])
def test_coefficients_descriptor_ranks_by_iou_and_is_rotation_sensitive(
    tmp_path, generate_blobs, transform_polygon, basis
):
    outlines = generate_blobs(600)
    polygons = Polygons.from_arrays(outlines)
    sizes = np.sqrt(polygons.compute_areas())[:, None]
    regions = shapely.polygons(list(polygons.normalize(polygons.compute_centroids(), sizes)))
    intersections = shapely.area(shapely.intersection(regions[0], regions))
    expected_ious = intersections / (2 - intersections)
    with ShapeIndex(tmp_path, "coefficients", ese.Codec.fit(outlines, basis)) as index:
        index.add(outlines)
        matches = index.search(transform_polygon(outlines[0], scale=3), 20)
        assert index.search(transform_polygon(outlines[0], angle=90))[0].id != 1
    assert set(np.argsort(-expected_ious)[:10] + 1) <= {match.id for match in matches}
    for match in matches:
        assert match.distance == pytest.approx(1 - expected_ious[match.id - 1], abs=0.02)


def test_coefficients_descriptor_is_linear_in_predicted_coefficients(
    tmp_path, generate_blobs, make_instances
):
    instances = make_instances(generate_blobs(2))
    with ShapeIndex(tmp_path, "coefficients", instances.codec) as index:
        for factor in (0, 1, 2):
            index.add(replace(instances[0], coefficients=instances.coefficients[:1] * factor))
        zeroed, original, doubled = index.vectors()[1]
    assert np.abs(original - zeroed).max() > 0.02
    np.testing.assert_allclose(doubled - original, original - zeroed, atol=0.003)


def test_coefficients_index_rejects_different_codec(
    tmp_path, generate_blobs, make_instances, codec
):
    other_codec = ese.Codec.fit(generate_blobs(50), "chebyshev")
    instances = make_instances(generate_blobs(1), codec=other_codec)
    with ShapeIndex(tmp_path, "coefficients", codec) as index:
        for method in (index.add, index.search):
            with pytest.raises(ShapeIndexError, match=other_codec.fingerprint):
                method(instances)
    with pytest.raises(ShapeIndexError, match=codec.fingerprint):
        ShapeIndex(tmp_path, "coefficients", other_codec)


def test_invariant_descriptor_on_kimia99_retrieves_same_class(index, data_root):
    directory = data_root / "kimia99"
    rows = [line.split(",") for line in (directory / "labels.csv").read_text().split()[1:]]
    outlines = [outline_of(read_silhouette(directory / filename)) for filename, _ in rows]
    index.add(outlines, labels=[label for _, label in rows])
    results = index.search_many(outlines, 2)
    assert sum(query.label == neighbor.label for query, neighbor in results) >= 97
