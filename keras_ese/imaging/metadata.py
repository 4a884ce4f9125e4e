"""The page count, channel count and calibration of an image file."""

import math
from dataclasses import dataclass

from keras_ese.imaging.opening import ImageFile, open_image, wrap_decode_errors
from keras_ese.imaging.validation import resolve_page_index

# Files round the width and the height of a square pixel separately.
_SQUARE_PIXEL_TOLERANCE = 0.005


@dataclass(frozen=True)
class ImageMetadata:
    """The properties of an image file that its header declares.

    Attributes:
        page_count: The number of pages, over all series, time points and depths.
        channel_count: The number of channels that `read_image` returns.
        pixel_size: The side of one pixel in `unit`. It is `None` if the file has no calibration,
            or if its pixels are not square. A DPI value is not a calibration.
        unit: The unit of `pixel_size`, such as "um", "nm" or "mm", or `None` if that is `None`.
        has_square_pixels: False if the calibration's pixel width and height differ by over 0.5%.
            No single factor then converts lengths to a physical unit.
    """

    page_count: int
    channel_count: int
    pixel_size: float | None = None
    unit: str | None = None
    has_square_pixels: bool = True


def read_image_metadata(path: ImageFile, page: int | None = None) -> ImageMetadata:
    """Read the metadata of an image file, without decoding its pixels.

    Args:
        path: The image file, or its bytes.
        page: The zero-based index of the page to describe, by default the first. The series of
            one file can differ in their channel count and calibration.

    Raises:
        ImageError: If the header cannot be read, a stack is truncated, or `page` is invalid.
    """
    with wrap_decode_errors(path), open_image(path) as reader:
        page_count = reader.count_pages()
        header = reader.read_header(resolve_page_index(page or 0, page_count))
    if header.calibration is None:
        return ImageMetadata(page_count, header.channel_count)
    width, height, unit = header.calibration
    if not math.isclose(width, height, rel_tol=_SQUARE_PIXEL_TOLERANCE):
        return ImageMetadata(page_count, header.channel_count, has_square_pixels=False)
    return ImageMetadata(page_count, header.channel_count, (width + height) / 2, unit)
