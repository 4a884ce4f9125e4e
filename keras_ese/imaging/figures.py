"""Image files that show several titled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_ese.imaging.grid import draw_image_grid

_MAX_CELL_WIDTH = 640
_MAX_CELL_HEIGHT = 450
_MAX_TITLE_LENGTH = 40


def save_titled_images(
    titled_images: Sequence[tuple[str, Any]], path: Path, column_count: int = 3
) -> None:
    """Resize images to a common size, keeping their aspect ratios, and save them as a grid.

    Args:
        titled_images: Pairs of a title and an RGB image, as a uint8 array or a Pillow image. Long
            titles are abbreviated.
        path: The image file to write.
        column_count: The maximum number of images in a row.
    """
    images = [Image.fromarray(np.asarray(image)) for _, image in titled_images]
    max_aspect_ratio = max(image.width / image.height for image in images)
    min_aspect_ratio = min(image.width / image.height for image in images)
    # A cell is at least square, so that the title of a narrow image is not cropped.
    cell_width = min(_MAX_CELL_WIDTH, round(_MAX_CELL_HEIGHT * max(1, max_aspect_ratio)))
    cell_height = min(_MAX_CELL_HEIGHT, max(1, round(cell_width / min_aspect_ratio)))
    cells = [_letterbox_image(image, cell_width, cell_height) for image in images]
    titles = [_abbreviate_title(title) for title, _ in titled_images]
    draw_image_grid(cells, column_count, titles).save(path, compress_level=3)


def _letterbox_image(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Resize an image to fit a white cell, and align it with the start of the title below."""
    factor = min(width / image.width, height / image.height)
    size = (max(1, round(image.width * factor)), max(1, round(image.height * factor)))
    cell = Image.new("RGB", (width, height), "white")
    cell.paste(image.resize(size), (0, height - size[1]))
    return np.asarray(cell)


def _abbreviate_title(title: str) -> str:
    return title if len(title) <= _MAX_TITLE_LENGTH else f"{title[:24]}…{title[-12:]}"
