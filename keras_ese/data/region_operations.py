"""Operations on annotated regions: connected components, holes and duplicates."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.shapes.masks import Rle, trace_mask
from keras_ese.shapes.rle import decode_cropped_mask, encode_cropped_mask

_MIN_DUPLICATE_IOU = 0.5


def split_connected_components(rle: Rle) -> list[Rle]:
    """Split a mask into its 8-connected components."""
    mask, (left, top) = decode_cropped_mask(rle)
    _, component_ids, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    components = []
    for component_id, (x, y, width, height, _) in enumerate(statistics[1:].tolist(), 1):
        crop = component_ids[y : y + height, x : x + width] == component_id
        components.append(encode_cropped_mask(crop, left + x, top + y, *rle["size"]))
    return components


def subtract_masks(rle: Rle, holes: Sequence[Rle]) -> Rle:
    """Remove the pixels of one or more `holes` from the mask `rle`."""
    overlap = coco_mask.merge([rle, coco_mask.merge(list(holes))], intersect=True)
    if not coco_mask.area(overlap):
        return rle
    mask, origin = decode_cropped_mask(rle)
    overlap_mask, overlap_origin = decode_cropped_mask(overlap)
    (x, y), (height, width) = overlap_origin - origin, overlap_mask.shape
    mask[y : y + height, x : x + width] &= ~overlap_mask
    return encode_cropped_mask(mask, origin[0], origin[1], *rle["size"])


def partition_into_polygons(rle: Rle) -> list[np.ndarray]:
    """Partition a mask into polygons that exclude its holes, by a vertical cut at each hole."""
    mask, (left, top) = decode_cropped_mask(rle)
    background = np.pad(~mask, 1, constant_values=True).view(np.uint8)
    statistics = cv2.connectedComponentsWithStats(background, connectivity=4)[2]
    # Components 0 and 1 are the mask and its exterior.
    hole_columns = (statistics[2:, cv2.CC_STAT_LEFT] - 1).tolist()
    return [
        outline + np.array([left + start, top])
        for start, stop in pairwise(sorted({0, *hole_columns, mask.shape[1]}))
        for outline in trace_mask(mask[:, start:stop])
    ]


def find_duplicate_masks(rles: list[Rle], reference_rles: list[Rle]) -> np.ndarray:
    """Compute a `(len(rles), len(reference_rles))` matrix, true where both are the same object."""
    if not rles or not reference_rles:
        return np.zeros((len(rles), len(reference_rles)), bool)
    return coco_mask.iou(rles, reference_rles, [0] * len(reference_rles)) > _MIN_DUPLICATE_IOU
