"""Outlines for the boxes of one image: the choice of crops, and the tracing of mask logits."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from keras_ese.imaging.drawing import to_display_rgb
from keras_ese.shapes.masks import trace_mask

# A function with the signature of `SamPredictor.predict_logits`.
type LogitPredictor = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Left, top, right and bottom, in pixels.
type Crop = tuple[int, int, int, int]

# A crop is halved until the long side of its box is at least this fraction of its own.
_MIN_BOX_TO_CROP_RATIO = 1 / 10
# Smaller crops multiply the CPU time for dense objects, and do not improve their outlines.
_MIN_CROP_SIDE = 192
# The overlap of adjacent crops exceeds the size of their boxes, so one crop contains each box.
_CROP_STRIDE_FRACTION = 0.75
# Masks are traced with this many pixels on the long side of their box.
_MASK_SIDE = 256
_SIMPLIFICATION_TOLERANCE = 1.0
_MIN_PIECE_AREA_FRACTION = 0.05
_LOGIT_TOLERANCE = 1e-3


def predict_outlines(
    image: np.ndarray, boxes: Sequence[np.ndarray], predict_logits: LogitPredictor
) -> list[list[np.ndarray]]:
    """Predict the outline of the object in each box.

    Args:
        image: `(height, width, channels)` pixels of any dtype that `read_image` returns.
        boxes: The `(4, 2)` corners of each box, which may be rotated. Each overlaps the image.
        predict_logits: The mask predictor. It is called once for each distinct crop.

    Returns:
        For each box, one or more `(point_count, 2)` polygons that are inside it and the image.
    """
    height, width = image.shape[:2]
    bounds = np.array([[*box.min(axis=0), *box.max(axis=0)] for box in boxes])
    bounds = bounds.clip(0, (width, height, width, height))
    indices_by_crop = defaultdict(list)
    for index, box_bounds in enumerate(bounds):
        indices_by_crop[select_crop(box_bounds, height, width)].append(index)
    outlines = {}
    for crop, indices in indices_by_crop.items():
        left, top, right, bottom = crop
        # The contrast is stretched per crop, because a small object hardly affects the percentiles
        # of a large image.
        pixels = to_display_rgb(image[top:bottom, left:right])
        logits = predict_logits(pixels, bounds[indices] - (left, top, left, top))
        for index, box_logits in zip(indices, logits, strict=True):
            outlines[index] = _trace_logits(box_logits, crop, boxes[index], bounds[index])
    return [outlines[index] for index in range(len(boxes))]


def select_crop(bounds: np.ndarray, height: int, width: int) -> Crop:
    """Select a crop that contains `bounds`, from a pyramid of grids so that boxes share crops."""
    max_side = max(bounds[2:] - bounds[:2]) / _MIN_BOX_TO_CROP_RATIO
    side = max(height, width)
    while side > max_side and side >= 2 * _MIN_CROP_SIDE:
        side = math.ceil(side / 2)
    starts = []
    for center, extent in zip((bounds[:2] + bounds[2:]) / 2, (width, height), strict=True):
        last_start = max(extent - side, 0)
        crop_count = 1 + math.ceil(last_start / (_CROP_STRIDE_FRACTION * side))
        candidates = np.linspace(0, last_start, crop_count).round()
        starts.append(int(candidates[np.abs(candidates + side / 2 - center).argmin()]))
    left, top = starts
    return left, top, min(left + side, width), min(top + side, height)


def _trace_logits(
    logits: np.ndarray, crop: Crop, box: np.ndarray, bounds: np.ndarray
) -> list[np.ndarray]:
    """Trace the pieces of the mask inside `box`, given `logits` that span `crop`."""
    origin, extent = bounds[:2], bounds[2:] - bounds[:2]
    mask_size = np.ceil(extent * _MASK_SIDE / extent.max()).astype(int)
    mask_pixel_size = extent / mask_size
    logit_pixel_size = np.subtract(crop[2:], crop[:2]) / logits.shape[::-1]
    # The transform maps the center of a mask pixel to its position in `logits`.
    offset = (origin + mask_pixel_size / 2 - crop[:2]) / logit_pixel_size - 0.5
    transform = np.column_stack([np.diag(mask_pixel_size / logit_pixel_size), offset])
    values = cv2.warpAffine(
        logits,
        transform,
        mask_size.tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    corners = ((box - origin) / mask_pixel_size - 0.5).round().astype(np.int32)
    is_in_box = cv2.fillPoly(np.zeros(values.shape, np.uint8), [corners], 1).view(bool)
    # Each box has an object, so the threshold is lowered for a mask that would be almost empty.
    box_values = values[is_in_box]
    threshold = min(0, (np.median(box_values) + box_values.max()) / 2 - _LOGIT_TOLERANCE)
    pieces = [piece.astype(np.float32) for piece in trace_mask(is_in_box & (values >= threshold))]
    min_area = _MIN_PIECE_AREA_FRACTION * max(map(cv2.contourArea, pieces))
    return [
        origin + _simplify_polygon(piece) * mask_pixel_size
        for piece in pieces
        if cv2.contourArea(piece) >= min_area
    ]


def _simplify_polygon(polygon: np.ndarray) -> np.ndarray:
    """Remove the vertices that only follow the pixel grid, unless the polygon would collapse."""
    simplified = cv2.approxPolyDP(polygon, _SIMPLIFICATION_TOLERANCE, closed=True)[:, 0]
    return simplified if len(simplified) >= 3 else polygon
