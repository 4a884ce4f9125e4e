"""The ground-truth region of an object, in its annotated form: polygons or an RLE mask."""

from collections.abc import Sequence

import numpy as np
import shapely
from pycocotools import mask as coco_mask

from keras_ese.shapes.masks import Rle, rasterize_polygons, trace_mask
from keras_ese.shapes.rle import decode_cropped_mask

# Polygons of shape `(point_count, 2)`, whose union is the region, or a compressed COCO RLE mask.
type Region = Sequence[np.ndarray] | Rle

# The cost of a repair grows with the number of self-intersections, so an invalid region with more
# points than this is rasterized instead.
_MAX_REPAIR_POINTS = 300


def region_to_rle(region: Region, height: int, width: int) -> Rle:
    """Rasterize a region with pycocotools, in an image of `height` by `width` pixels."""
    if isinstance(region, dict):
        return region
    rles = rasterize_polygons(region, height, width)
    return rles[0] if len(rles) == 1 else coco_mask.merge(rles)


def region_to_polygons(region: Region, height: int, width: int) -> list[np.ndarray]:
    """Clip a region to its image, and return each piece's outer boundary as `(point_count, 2)`."""
    repaired = _repair_region(region, height, width)
    if isinstance(repaired, dict):
        mask, origin = decode_cropped_mask(repaired)
        return [outline + origin for outline in trace_mask(mask)]
    return [shapely.get_coordinates(polygon.exterior)[:-1] for polygon in repaired]


def compute_region_area(region: Region, height: int, width: int) -> float:
    """Compute the area of a region inside its image, in square pixels, excluding holes."""
    repaired = _repair_region(region, height, width)
    if isinstance(repaired, dict):
        return float(coco_mask.area(repaired))
    return float(shapely.area(repaired).sum())


def is_self_intersecting(region: Region) -> bool:
    """Test whether any polygon crosses or touches itself, as one with a bridge to a hole does."""
    if isinstance(region, dict):
        return False
    return not all(shapely.linearrings(ring).is_simple for ring in region)


def repair_and_clip_polygons(
    polygons: Sequence[shapely.Polygon], height: int, width: int
) -> list[shapely.Polygon]:
    """Repair polygons by the even-odd rule, merge them, and clip the union to an image.

    Returns:
        Valid polygons that do not overlap and have a positive area.
    """
    union = shapely.union_all(shapely.make_valid(polygons))
    # The intersection may be a geometry collection that contains multipolygons.
    parts = shapely.get_parts(shapely.get_parts(union & shapely.box(0, 0, width, height)))
    return [part for part in parts if part.area > 0]


def _repair_region(region: Region, height: int, width: int) -> list[shapely.Polygon] | Rle:
    """Convert a region to valid, disjoint polygons inside the image, or else to an RLE mask."""
    if isinstance(region, dict):
        return region
    polygons = [shapely.polygons(ring) for ring in region]
    multipolygon = shapely.multipolygons(polygons)
    left, top, right, bottom = multipolygon.bounds
    if multipolygon.is_valid:
        if left >= 0 and top >= 0 and right <= width and bottom <= height:
            return polygons
    elif sum(map(len, region)) > _MAX_REPAIR_POINTS:
        rle = region_to_rle(region, height, width)
        if coco_mask.area(rle):
            return rle
    return repair_and_clip_polygons(polygons, height, width)
