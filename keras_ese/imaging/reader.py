"""The interface that the reader of each image format implements."""

from typing import NamedTuple, Protocol

import numpy as np

from keras_ese.imaging.calibration import Calibration

# The axes of one page, in output order: rows, columns, channels and samples (such as RGB). All
# other axes, such as depth and time, are flattened into the page index.
IMAGE_AXES = "YXCS"


class PageHeader(NamedTuple):
    """The upright size of a page, its number of channels without alpha, and its calibration."""

    height: int
    width: int
    channel_count: int
    calibration: Calibration | None = None


class ImageReader(Protocol):
    """An open image file."""

    def count_pages(self) -> int:
        """Count the pages, and raise `ImageError` if the file lacks some that it declares."""

    def read_header(self, page_index: int) -> PageHeader:
        """Describe a page without decoding it."""

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        """Decode a page to upright pixels, and return whether their last channel is alpha."""


def move_channels_last(pixels: np.ndarray, axes: str) -> np.ndarray:
    """Convert one page, whose `axes` are in `IMAGE_AXES`, to `(height, width, channels)`."""
    pixels = pixels.transpose([axes.index(axis) for axis in IMAGE_AXES if axis in axes])
    return pixels.reshape(*pixels.shape[:2], -1)
