"""Grids of images, with optional captions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Lengths in pixels.
_GAP = 4
_FONT_SIZE = 13
_LINE_HEIGHT = 16


def draw_image_grid(
    images: Sequence[np.ndarray],
    column_count: int,
    captions: Sequence[str] | None = None,
    title: str | None = None,
) -> Image.Image:
    """Draw images in rows, on a white background. Each column is as wide as its widest image.

    Args:
        images: RGB uint8 arrays of shape `(height, width, 3)`. They are not resized.
        column_count: The maximum number of images in a row.
        captions: The text under each image. It may have several lines, and is cropped to its cell.
        title: One line of text above the grid.
    """
    font = _load_font("".join([title or "", *(captions or ())]))
    line_count = max((len(caption.splitlines()) for caption in captions or ()), default=0)
    image_height = max((image.shape[0] for image in images), default=0) + _GAP
    cell_height = image_height + line_count * _LINE_HEIGHT + (_GAP if line_count else 0)
    column_count = max(1, min(column_count, len(images)))
    row_count = max(1, -(-len(images) // column_count))
    column_widths = [
        max((image.shape[1] for image in images[column::column_count]), default=0) + _GAP
        for column in range(column_count)
    ]
    top = 2 * _LINE_HEIGHT if title else 0
    width = max(sum(column_widths), int(font.getlength(title or "")) + 2 * _GAP)
    grid = Image.new("RGB", (width, top + row_count * cell_height), "white")
    ImageDraw.Draw(grid).text((_GAP, _LINE_HEIGHT // 2), title or "", "black", font)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        cell = Image.new("RGB", (column_widths[column] - _GAP, cell_height), "white")
        cell.paste(Image.fromarray(image))
        for line_index, line in enumerate(captions[index].splitlines() if captions else ()):
            position = (0, image_height + line_index * _LINE_HEIGHT)
            ImageDraw.Draw(cell).text(position, line, "black", font)
        grid.paste(cell, (sum(column_widths[:column]) + _GAP // 2, top + row * cell_height))
    return grid


def _load_font(text: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a font that has the glyphs of `text`. Pillow's default font lacks accented letters."""
    if text.isascii():
        return ImageFont.load_default(_FONT_SIZE)
    import matplotlib  # Deferred, because it is slow to import.

    return ImageFont.truetype(
        Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _FONT_SIZE
    )
