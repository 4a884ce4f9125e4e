import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from scipy.ndimage import binary_fill_holes

from keras_ese.shapes import regions
from keras_ese.shapes.masks import decode_rles, rasterize_polygons

image_sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))
masks = arrays(bool, image_sizes)
rings = arrays(float, st.tuples(st.integers(3, 9), st.just(2)), elements=st.integers(-20, 80))


@given(masks.filter(np.any))
def test_region_to_polygons_of_mask_fills_holes(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    pieces = regions.region_to_polygons(rle, *mask.shape)
    rasterized = decode_rles(rasterize_polygons(pieces, *mask.shape)).any(axis=0)
    assert np.array_equal(rasterized, binary_fill_holes(mask))


@given(st.lists(rings, min_size=1, max_size=3))
def test_region_to_polygons_of_random_rings_covers_mask_within_image(region):
    pieces = regions.region_to_polygons(region, 50, 60)
    assert all((piece >= 0).all() and (piece <= (60, 50)).all() for piece in pieces)
    y, x = np.nonzero(decode_rles([regions.region_to_rle(region, 50, 60)])[0])
    edges = shapely.multilinestrings([shapely.linearrings(ring) for ring in region])
    centers = shapely.points(x + 0.5, y + 0.5)
    interior_centers = centers[shapely.distance(edges, centers) > 0.5]
    assert shapely.intersects(
        shapely.union_all([*map(shapely.polygons, pieces)]), interior_centers
    ).all()


def test_self_intersecting_quadrilateral_splits_into_two_triangles():
    region = [np.array([[0, 0], [20, 20], [20, 0], [0, 20.0]])]
    assert (
        regions.is_self_intersecting(region) and regions.compute_region_area(region, 30, 30) == 200
    )
    pieces = regions.region_to_polygons(region, 30, 30)
    assert [shapely.Polygon(piece).area for piece in pieces] == [100, 100]


def test_region_area_of_large_invalid_polygon_equals_mask_area():
    region = [np.random.default_rng(0).uniform(0, 200, (20_000, 2))]
    area = coco_mask.area(regions.region_to_rle(region, 200, 200))
    assert regions.compute_region_area(region, 200, 200) == area > 0
