"""A plot of the instances that the default codec reconstructs worst."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from keras_ese.errors import DataError
from keras_ese.evaluation.reconstruction import (
    GroundTruthShape,
    compute_mask_ious,
    reconstruct_cross_validated,
)
from keras_ese.imaging.drawing import to_display_rgb
from keras_ese.imaging.grid import draw_image_grid
from keras_ese.shapes.rle import decode_cropped_mask

_TILE_SIZE = 240
_COLUMN_COUNT, _ROW_COUNT = 4, 3
_MASK_COLOR, _OUTLINE_COLOR = (0, 200, 255), (255, 220, 0)
_MISSING_IMAGE_COLOR = (40, 40, 40)
# OpenCV takes subpixel coordinates as fixed-point integers with this many fractional bits.
_FRACTIONAL_BITS = 4


def plot_worst_reconstructions(
    shapes: Sequence[GroundTruthShape], class_names: Sequence[str]
) -> Image.Image:
    """Draw a grid of the 12 shapes with the lowest reconstruction IoU.

    Args:
        shapes: At least one shape.
        class_names: The class names of their dataset, for the captions.

    Returns:
        An RGB image, with each ground-truth mask in blue and its reconstruction in yellow.
    """
    outlines = reconstruct_cross_validated(shapes)
    ious = compute_mask_ious(shapes, outlines)
    tiles, captions = [], []
    for index in np.argsort(ious, kind="stable")[: _COLUMN_COUNT * _ROW_COUNT]:
        shape = shapes[index]
        class_name = class_names[shape.sample.labels[shape.row]]
        tiles.append(_draw_tile(shape, outlines[index]))
        captions.append(f"IoU {ious[index]:.2f}  {class_name[:22]}\n{shape.sample.path.name[-28:]}")
    title = "The worst reconstructions. Blue: the ground-truth mask. Yellow: the codec's outline."
    return draw_image_grid(tiles, _COLUMN_COUNT, captions, title)


def _draw_tile(shape: GroundTruthShape, outline: np.ndarray) -> np.ndarray:
    """Draw a magnified crop around a shape, with its mask and `outline`."""
    mask, mask_offset = decode_cropped_mask(shape.rle)
    zoom = _TILE_SIZE / (1.3 * max(mask.shape) + 6)
    tile_origin = mask_offset + np.array(mask.shape[::-1]) / 2 - _TILE_SIZE / 2 / zoom
    try:
        tile = _crop_and_zoom(to_display_rgb(shape.sample.image()), tile_origin, zoom)
    except DataError:
        tile = np.full((_TILE_SIZE, _TILE_SIZE, 3), _MISSING_IMAGE_COLOR, np.uint8)
    tile_mask = _crop_and_zoom(mask, tile_origin - mask_offset, zoom)
    tile[tile_mask] = (tile[tile_mask] + np.array(_MASK_COLOR)) // 2
    points = np.rint(((outline - tile_origin) * zoom - 0.5) * 2**_FRACTIONAL_BITS).astype(np.int32)
    return cv2.polylines(
        tile, [points], True, _OUTLINE_COLOR, 2, cv2.LINE_AA, shift=_FRACTIONAL_BITS
    )


def _crop_and_zoom(pixels: np.ndarray, origin: np.ndarray, zoom: float) -> np.ndarray:
    """Return the tile whose top left corner is at `origin`, an `(x, y)` position in `pixels`."""
    x, y = origin.tolist()
    window = (x, y, x + _TILE_SIZE / zoom, y + _TILE_SIZE / zoom)
    image = Image.fromarray(pixels)
    return np.array(image.transform((_TILE_SIZE, _TILE_SIZE), Image.Transform.EXTENT, window))
