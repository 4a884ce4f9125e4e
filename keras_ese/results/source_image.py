"""The channels and the calibration of an image, as measurements need them."""

import os
from collections.abc import Sequence

import numpy as np

from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import ImageSource, read_image
from keras_ese.imaging.metadata import ImageMetadata, read_image_metadata


class NonSquarePixelsError(ImageError):
    """The calibration of an image declares pixels that are not square."""


def read_calibration(image: ImageSource | None, page: int | None) -> tuple[float | None, str]:
    """Return the pixel size and the unit that an image file declares, or `(None, "px")`.

    Raises:
        ImageError: If the file cannot be read, or its pixels are not square.
    """
    if not isinstance(image, str | os.PathLike | bytes):
        return None, "px"
    metadata = read_image_metadata(image, page)
    if not metadata.has_square_pixels:
        raise NonSquarePixelsError(
            "its calibration declares pixels that are not square, so lengths, angles and shape "
            "factors would be distorted. Resample it to square pixels, or override the "
            "calibration with `pixel_size` (--pixel-size).",
            None if isinstance(image, bytes) else image,
        )
    return metadata.pixel_size, metadata.unit or "px"


def has_pages_as_channels(metadata: ImageMetadata, channels: Sequence[int] | None) -> bool:
    """Test whether `channels` index the pages of a file, if no page is selected."""
    return channels is not None and metadata.page_count > 1 and metadata.channel_count == 1


def read_measured_channels(
    image: ImageSource, page: int | None, channels: Sequence[int] | None
) -> np.ndarray:
    """Read all channels of an image, with the same indices as `read_image` uses for `channels`.

    Args:
        image: Anything that `read_image` takes.
        page: The zero-based page to read.
        channels: The channels that are segmented. An alpha channel is kept only if it is selected.

    Returns:
        Pixels of shape `(height, width, channels)`.

    Raises:
        ImageError: If `image` cannot be decoded, or `page` or `channels` is missing or invalid.
    """
    if channels is None:
        return read_image(image, page)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3:
        return image  # `read_image` would drop a fourth channel as alpha.
    if page is None and isinstance(image, str | os.PathLike | bytes):
        metadata = read_image_metadata(image)
        if has_pages_as_channels(metadata, channels):
            pages = [read_image(image, index) for index in range(metadata.page_count)]
            # A page of another shape, such as a thumbnail, cannot be measured.
            shape = (*pages[0].shape[:2], 1)
            return np.dstack([p if p.shape == shape else np.full(shape, np.nan) for p in pages])
    pixels = read_image(image, page)
    if max(channels, default=0) == pixels.shape[2]:
        return np.dstack([pixels, read_image(image, page, [max(channels)])])
    return pixels
