"""Grids of shapes, each drawn on a crop of its source image."""

import json
import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from keras_ese.common.notebook import encode_png
from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import ImageSource, read_image
from keras_ese.imaging.drawing import draw_outlines, to_display_rgb
from keras_ese.imaging.grid import draw_image_grid
from retrieval.records import Match, Shape, Source

logger = logging.getLogger(__name__)

_TILE_SIZE = 160
# The side of a crop, relative to the longer side of the polygon's bounding box.
_CROP_SCALE = 1.4
_COLUMN_COUNT = 6
# With the query, this fills eight rows.
_MAX_NOTEBOOK_MATCHES = 47
_BACKGROUND_INTENSITY = 32
# Indices into the palette of `draw_outlines`.
_QUERY_COLOR_INDEX = 0
_MATCH_COLOR_INDEX = 2


class Matches(list[Match]):
    """The matches of one query, nearest first. A notebook displays them as an image.

    Attributes:
        query: The `(point_count, 2)` polygon of the query.
    """

    def __init__(self, matches: Sequence[Match], query: np.ndarray) -> None:
        super().__init__(matches)
        self.query = query

    def _repr_png_(self) -> bytes:
        return encode_png(plot_matches(self.query, self[:_MAX_NOTEBOOK_MATCHES]))


def plot_matches(
    query: np.ndarray | Shape, matches: Sequence[Match], image: ImageSource | None = None
) -> np.ndarray:
    """Draw a query and its matches in a grid.

    Each shape is drawn on a crop of its source image, or on a uniform background if it has none.

    Args:
        query: A `(point_count, 2)` polygon, or a stored shape.
        matches: The result of `ShapeIndex.search`.
        image: The image that contains `query`. Defaults to the image of the stored shape, or of
            the match whose polygon equals `query`.

    Returns:
        An RGB uint8 array of shape `(height, width, 3)`.

    Raises:
        ImageError: If `image` cannot be read.

    Example:
        ```python
        grid = plot_matches(polygon, index.search(polygon, k=5))
        PIL.Image.fromarray(grid).save("matches.png")
        ```
    """
    polygon = query.polygon if isinstance(query, Shape) else np.asarray(query, np.float32)
    query_image = None
    if image is not None:
        query_image = to_display_rgb(read_image(image))
    else:
        for shape in [query] if isinstance(query, Shape) else matches:
            if np.array_equal(shape.polygon, polygon):
                query_image = read_display_image(shape)
                break
    tiles = [draw_shape_crop(query_image, polygon, _QUERY_COLOR_INDEX)]
    tiles += [draw_shape_crop(read_display_image(match), match.polygon) for match in matches]
    captions = ["query" if matches else "query\nno match"]
    captions += [_format_caption(match, match.distance) for match in matches]
    return _draw_tile_grid(tiles, captions)


def plot_shapes(shapes: Sequence[Shape], values: Sequence[float]) -> np.ndarray:
    """Draw stored shapes in a grid, with one of `values` in the caption of each.

    Returns:
        An RGB uint8 array of shape `(height, width, 3)`.
    """
    tiles = [draw_shape_crop(read_display_image(shape), shape.polygon) for shape in shapes]
    captions = [_format_caption(shape, value) for shape, value in zip(shapes, values, strict=True)]
    # Without shapes, a blank tile keeps the image at a visible size.
    return _draw_tile_grid(tiles or [np.full((_TILE_SIZE, _TILE_SIZE, 3), 255, np.uint8)], captions)


def read_display_image(record: Shape | Source) -> np.ndarray | None:
    """Read the image of a shape or source for display.

    Returns:
        An RGB uint8 array of shape `(height, width, 3)`, which is cached and must not be modified.
        None if the record has no image or the image cannot be read.
    """
    if record.image is None:
        return None
    try:
        options_json = json.dumps(record.image_options)
        return _read_cached_image(record.image, options_json, record.image.stat().st_mtime)
    except (ImageError, OSError) as error:
        logger.warning("Drawing the outline without its image: %s", error)
        return None


def draw_shape_crop(
    image: np.ndarray | None, polygon: np.ndarray, color_index: int = _MATCH_COLOR_INDEX
) -> np.ndarray:
    """Draw a polygon on a square crop of its image.

    Args:
        image: An RGB uint8 array of shape `(height, width, 3)`, or None for a uniform background.
        polygon: The `(point_count, 2)` vertices, in the pixels of `image`.
        color_index: An index into the palette of `draw_outlines`.

    Returns:
        An RGB uint8 array of shape `(160, 160, 3)`.
    """
    box_min, box_max = polygon.min(axis=0).astype(float), polygon.max(axis=0).astype(float)
    crop_size = _CROP_SCALE * (box_max - box_min).max()
    origin, zoom = (box_min + box_max - crop_size) / 2, _TILE_SIZE / crop_size
    tile = np.full((_TILE_SIZE, _TILE_SIZE, 3), _BACKGROUND_INTENSITY, np.uint8)
    if image is not None:
        region_origin = (origin - 2).clip(0).astype(int)
        left, top = region_origin
        right, bottom = (origin + crop_size + 3).clip(0).astype(int)
        region = image[top:bottom, left:right]
        if region.size:
            # `warpAffine` does not antialias, so a large region is downscaled first.
            region_size = region.shape[1::-1]
            downscaled_size = [math.ceil(length * min(zoom, 1)) for length in region_size]
            region = cv2.resize(region, downscaled_size, interpolation=cv2.INTER_AREA)
            scale = zoom * np.array(region_size) / downscaled_size
            # OpenCV has pixel centers at integer coordinates.
            translation = (region_origin - origin) * zoom + (scale - 1) / 2
            transform = np.column_stack([np.diag(scale), translation])
            background = (_BACKGROUND_INTENSITY,) * 3
            tile = cv2.warpAffine(region, transform, tile.shape[:2], borderValue=background)
    # `draw_outlines` stretches the contrast of a grayscale image. One non-gray pixel disables
    # that, so that all crops have the same intensity scale.
    tile[0, 0, 0] ^= 1
    return draw_outlines(tile, [(polygon - origin) * zoom], [color_index])


@lru_cache(maxsize=2)
def _read_cached_image(path: Path, options_json: str, modification_time: float) -> np.ndarray:
    """Read an image for display. `modification_time` is only part of the cache key."""
    return to_display_rgb(read_image(path, **json.loads(options_json)))


def _format_caption(shape: Shape, value: float) -> str:
    return f"{value:.3f}  {shape.label or ''}\n#{shape.id}  {Path(shape.source or '').name}"


def _draw_tile_grid(tiles: list[np.ndarray], captions: list[str]) -> np.ndarray:
    # A one-pixel white margin widens the gap between adjacent crops.
    padded_tiles = [np.pad(tile, [(1, 1), (1, 1), (0, 0)], constant_values=255) for tile in tiles]
    return np.array(draw_image_grid(padded_tiles, _COLUMN_COUNT, captions))
