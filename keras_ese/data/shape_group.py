"""An accumulator for formats in which several shapes can form one instance."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.polygon_validation import find_invalid_polygons
from keras_ese.data.region_operations import subtract_masks
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import Rle, rasterize_polygons


@dataclass(slots=True)
class ShapeGroup:
    """The shapes of one instance.

    Attributes:
        class_name: The class of all the shapes.
        first_shape_number: The 1-based position of the first shape in its image, for messages.
        rings: Polygons as flat `[x0, y0, x1, y1, ...]` lists of pixel coordinates.
        masks: RLE masks of the size of the image.
        layer: The position in the drawing order. Higher layers cover lower ones.
        is_crowd: Whether the instance is a crowd region.
    """

    class_name: str
    first_shape_number: int
    rings: list[list[float]] = field(default_factory=list)
    masks: list[Rle] = field(default_factory=list)
    layer: float = 0
    is_crowd: bool = False


def rasterize_rings(rings: list[list[float]], size: tuple[int, int]) -> list[Rle]:
    """Rasterize the valid polygons among flat `rings`, in an image of `(height, width)`."""
    arrays = [np.reshape(ring, (-1, 2)) for ring in rings if len(ring) >= 6 and not len(ring) % 2]
    if not arrays:
        return []
    invalid = find_invalid_polygons(Polygons.from_arrays(arrays), np.tile(size, (len(arrays), 1)))
    arrays = [array for index, array in enumerate(arrays) if index not in invalid]
    return rasterize_polygons(arrays, *size) if arrays else []


def add_layered_groups(
    groups: Collection[ShapeGroup],
    background_class: str,
    record: ImageRecord,
    builder: DatasetBuilder,
) -> None:
    """Add each group as an instance, minus the groups of `background_class` in higher layers."""
    cutouts = [
        (group.layer, rle)
        for group in groups
        if group.class_name == background_class
        for rle in (*group.masks, *rasterize_rings(group.rings, record.size))
    ]
    for group in groups:
        if group.class_name == background_class:
            continue
        rings, masks = group.rings, group.masks
        holes = [rle for layer, rle in cutouts if layer > group.layer]
        if holes and (parts := [*masks, *rasterize_rings(rings, record.size)]):
            union = coco_mask.merge(parts)
            if (difference := subtract_masks(union, holes)) != union:
                rings, masks = [], [difference]
        builder.add_instance(
            record, group.class_name, group.first_shape_number, rings, masks, group.is_crowd
        )
