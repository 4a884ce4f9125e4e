"""Vectorized detection of annotated polygons that cannot be used."""

import numpy as np

from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.regions import compute_region_area

# The cost of rasterization is proportional to a polygon's perimeter, so both of these are bounded.
_MAX_COORDINATE_TO_IMAGE_SIZE_RATIO = 10
_MAX_PERIMETER_PIXELS = 10_000_000


def find_invalid_polygons(polygons: Polygons, image_sizes: np.ndarray) -> dict[int, str]:
    """Find the polygons that have no area in their image or are too large to rasterize.

    Args:
        polygons: The polygons to validate, in pixel coordinates.
        image_sizes: `(polygon_count, 2)` height and width of each polygon's image.

    Returns:
        A mapping from the index of each invalid polygon to its fault kind.
    """
    with np.errstate(all="ignore"):
        boxes, image_extents = polygons.compute_boxes(), image_sizes[:, ::-1]
        box_mins, box_maxes = boxes[:, :2], boxes[:, 2:]
        max_coordinates = _MAX_COORDINATE_TO_IMAGE_SIZE_RATIO * image_extents.max(axis=1)
        # The comparison is negated so that NaN coordinates are selected too.
        is_out_of_range = ~(np.abs(boxes).max(axis=1) <= max_coordinates)
        # A valid self-intersecting polygon can have zero signed area, so these are only candidates.
        crosses_border = ((box_mins < 0) | (box_maxes > image_extents)).any(axis=1)
        may_be_empty = (polygons.compute_areas() < 1e-6) | crosses_border
        # Compute the exact perimeter only where a cheap upper bound exceeds the limit.
        is_too_long = polygons.counts * np.hypot(*(box_maxes - box_mins).T) > _MAX_PERIMETER_PIXELS
        perimeters = polygons.take(is_too_long).compute_perimeters()
        is_too_long[is_too_long] = perimeters > _MAX_PERIMETER_PIXELS
    is_normalized = (
        (box_mins >= 0) & (box_maxes <= 1) & (box_maxes - box_mins < 1) & (image_extents > 1)
    ).all(axis=1)

    fault_kinds = {}
    is_candidate = is_out_of_range | is_too_long | may_be_empty | is_normalized
    for index in np.flatnonzero(is_candidate).tolist():
        start = polygons.starts[index]
        ring = polygons.points[start : start + polygons.counts[index]]
        if not np.isfinite(ring).all():
            fault_kinds[index] = "polygon with a coordinate that is not a number"
        elif is_out_of_range[index]:
            fault_kinds[index] = "polygon that reaches far outside the image"
        elif is_too_long[index]:
            fault_kinds[index] = f"polygon over {_MAX_PERIMETER_PIXELS:,} px long"
        elif is_normalized[index]:
            fault_kinds[index] = "polygon within the first pixel; coordinates must be in pixels"
        elif not compute_region_area([ring], *image_sizes[index].tolist()):
            is_outside = ((box_maxes[index] <= 0) | (box_mins[index] >= image_extents[index])).any()
            fault_kinds[index] = (
                "polygon outside the image" if is_outside else "polygon with no area"
            )
    return fault_kinds
