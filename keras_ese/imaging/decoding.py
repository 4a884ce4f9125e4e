"""Decoding of images to upright channels-last arrays, without rescaling their values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from keras_ese.errors import ImageError
from keras_ese.imaging.opening import ImageSource as ImageSource
from keras_ese.imaging.opening import open_image, wrap_decode_errors
from keras_ese.imaging.pillow import convert_pillow_image
from keras_ese.imaging.reader import ImageReader
from keras_ese.imaging.validation import MAX_PIXELS as MAX_PIXELS
from keras_ese.imaging.validation import resolve_page_index


def read_image(
    source: ImageSource, page: int | None = None, channels: Sequence[int] | None = None
) -> np.ndarray:
    """Read an image and apply its EXIF orientation.

    A channel is dropped as alpha if the file declares it so, or if it is the fourth of a uint8
    array.

    Args:
        source: A path, the bytes of an image file, a Pillow image, or a channels-last array.
        page: The zero-based index of the page to read. It is required for a multi-page file.
        channels: The zero-based indices of the channels to keep, in the order of the result. For a
            grayscale stack without `page`, they index the pages.

    Returns:
        A contiguous uint8, uint16 or float32 array of shape `(height, width, channels)`.

    Raises:
        ImageError: If `source` cannot be decoded, or `page` or `channels` is missing or invalid.
    """
    with wrap_decode_errors(source):
        if channels is None and isinstance(source, np.ndarray):
            _check_channels_last(source.shape)
        if channels is None or page is not None or isinstance(source, np.ndarray | Image.Image):
            pixels = _select_channels(*_decode_image(source, page), channels)
        else:
            with open_image(source) as reader:
                pixels = _read_channels_or_pages(reader, channels)
        return np.ascontiguousarray(_standardize_dtype(pixels))


def read_label_image(path: Path, page: int | None = None) -> np.ndarray:
    """Read the stored values of a label image, which are the indices for a palette image.

    Args:
        path: The image file.
        page: The zero-based index of the page to read. It is required for a multi-page file.

    Returns:
        An upright array of shape `(height, width, channels)`, without an alpha channel.

    Raises:
        ImageError: If the file cannot be decoded, or `page` is missing or invalid.
    """
    with wrap_decode_errors(path):
        pixels, has_alpha = _decode_image(path, page, apply_palette=False)
        return pixels[..., :-1] if has_alpha else pixels


def read_image_size(source: Path | bytes) -> tuple[int, int]:
    """Read the upright height and width of the first page of an image file from its header.

    Raises:
        ImageError: If the header cannot be read.
    """
    with wrap_decode_errors(source), open_image(source) as reader:
        header = reader.read_header(0)
        return header.height, header.width


def _decode_image(
    source: ImageSource, page: int | None, *, apply_palette: bool = True
) -> tuple[np.ndarray, bool]:
    """Decode to upright `(height, width, channels)`, and return whether the last one is alpha."""
    if isinstance(source, np.ndarray):
        pixels, has_alpha = source, source.shape[2:] == (4,) and source.dtype == np.uint8
    elif isinstance(source, Image.Image):
        pixels, has_alpha = convert_pillow_image(source, apply_palette)
    else:
        with open_image(source) as reader:
            page_index = resolve_page_index(page, reader.count_pages())
            pixels, has_alpha = reader.read_page(page_index, apply_palette=apply_palette)
    return _validate_pixels(pixels), has_alpha


def _validate_pixels(pixels: np.ndarray) -> np.ndarray:
    """Check the shape and dtype, and add a channel axis if there is none."""
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise ImageError(
            "expected a non-empty numeric array of shape (height, width) or "
            f"(height, width, channels). Received: shape={pixels.shape}, dtype={pixels.dtype}."
        )
    return np.atleast_3d(pixels)


def _read_channels_or_pages(reader: ImageReader, channels: Sequence[int]) -> np.ndarray:
    """Read `channels` of the only page, or the pages of a grayscale stack that they index."""
    page_count = reader.count_pages()
    if page_count == 1 or reader.read_header(0).channel_count > 1:
        pixels, has_alpha = reader.read_page(
            resolve_page_index(None, page_count), apply_palette=True
        )
        return _select_channels(_validate_pixels(pixels), has_alpha, channels)
    _check_channels(channels, page_count)
    pages = [_validate_pixels(reader.read_page(index, apply_palette=True)[0]) for index in channels]
    return np.dstack([pixels[..., 0] for pixels in pages])


def _select_channels(
    pixels: np.ndarray, has_alpha: bool, channels: Sequence[int] | None
) -> np.ndarray:
    """Keep `channels`, or by default every channel except alpha."""
    if channels is None:
        return pixels[..., :-1] if has_alpha else pixels
    _check_channels(channels, pixels.shape[2])
    indices = list(channels)
    return pixels if indices == list(range(pixels.shape[2])) else pixels[..., indices]


def _check_channels_last(shape: tuple[int, ...]) -> None:
    if len(shape) == 3 and shape[2] > max(shape[0], 4):
        raise ImageError(
            f"the shape {shape} has more channels than rows. Transpose a channels-first array to "
            "(height, width, channels), or select its channels with `channels`."
        )


def _check_channels(channels: Sequence[int], channel_count: int) -> None:
    if not len(channels) or not all(0 <= index < channel_count for index in channels):
        raise ImageError(
            f"`channels` must be one or more indices from 0 to {channel_count - 1}. "
            f"Received: channels={list(channels)}."
        )


def _standardize_dtype(pixels: np.ndarray) -> np.ndarray:
    """Convert to uint8, uint16 or finite float32, in native byte order."""
    if pixels.dtype == bool:
        return np.where(pixels, np.uint8(255), np.uint8(0))
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    # int64 is NumPy's default integer type, so it does not indicate the bit depth.
    if pixels.dtype == np.int64 and pixels.min() >= 0 and pixels.max() <= 255:
        return pixels.astype(np.uint8)
    pixels = pixels.astype(np.float32, copy=False)
    is_finite = np.isfinite(pixels)
    if is_finite.all():
        return pixels
    low, high = (pixels[is_finite].min(), pixels[is_finite].max()) if is_finite.any() else (0, 0)
    return np.nan_to_num(pixels, nan=low, neginf=low, posinf=high)
