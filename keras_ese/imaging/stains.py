"""Classification of the channels of an image as one signal, a color photo or different stains."""

import cv2
import numpy as np
from PIL import Image

# Statistics are computed from the means of square blocks, which suppress noise and JPEG artifacts.
_BLOCK_SIZE = 4
_MAX_SAMPLE_SIDE = 512
# The channels of an 8-bit grayscale image differ by at most this much after lossy compression.
_MAX_GRAY_DIFFERENCE = 3
# Lossy compression leaks up to this fraction of an 8-bit channel's range into an empty channel.
_MAX_LEAKAGE_FRACTION = 0.08
# Green dominates JPEG's luminance, so it leaks more, and equally into red and blue.
_MAX_GREEN_LEAKAGE_FRACTION = 0.14
_MIN_GREEN_LEAKAGE_CORRELATION = 0.4
# White pixels are a scale bar or text if they cover less than this fraction of the image.
_MIN_WHITE_VALUE = 200
_MAX_OVERLAY_FRACTION = 0.03
# A linear lookup table (LUT) gives channels with at least this correlation.
_MIN_LINEAR_LUT_CORRELATION = 0.98
# Another LUT has this many colors. In order of luminance, they form a curve whose length is at
# most `_MAX_LUT_LENGTH_RATIO` times the sum of the channels' ranges.
_LUT_COLOR_COUNT_RANGE = (32, 256)
_MAX_LUT_LENGTH_RATIO = 3.0
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114])
# Shading and texture affect all channels of a photo, so their gradients have this correlation.
_MIN_PHOTO_GRADIENT_CORRELATION = 0.7
# A stain leaves at least this percentage of its channel as a background that is flat, relative to
# the channel's range, and in 8 bits also dark, relative to its maximum.
_BACKGROUND_PERCENTILE = 40
_MAX_BACKGROUND_SPREAD = 0.07
_MAX_BACKGROUND_LEVEL = 0.25


def find_stain_channels(pixels: np.ndarray) -> tuple[int, ...]:
    """Find the channels of an image that cannot be averaged to grayscale.

    Args:
        pixels: The image, of shape `(height, width, channels)`.

    Returns:
        The indices of the channels with signal, if there is only one or they are different stains.
        The result is empty for an image with one channel or equal channels, for one stain under a
        color LUT, and for a color photo.
    """
    if pixels.shape[2] == 1:
        return ()
    stride = 1 + (max(pixels.shape[:2]) - 1) // _MAX_SAMPLE_SIDE
    sample = pixels[::stride, ::stride]
    if (sample == sample[..., :1]).all():
        return ()
    is_rgb = pixels.shape[2] == 3
    is_8_bit_rgb = is_rgb and pixels.dtype == np.uint8
    blocks = _average_blocks(sample)
    if is_8_bit_rgb:
        if np.ptp(blocks, axis=2).max() <= _MAX_GRAY_DIFFERENCE:
            return ()
        blocks[_find_overlay_blocks(sample)] = np.nan
    values = _flatten_valid_values(blocks)
    indices = _find_nonempty_channels(values, is_8_bit_rgb)
    if is_rgb and len(indices) > 1:
        if _compute_min_correlation(values[:, indices]) >= _MIN_LINEAR_LUT_CORRELATION:
            return ()
        if is_8_bit_rgb and _has_lut_colors(sample):
            return ()
        # A stain in gray or in a secondary color makes two channels equal.
        has_equal_pair = (sample == np.roll(sample, 1, axis=2)).all(axis=(0, 1)).any()
        if len(indices) == 3 and not has_equal_pair and _is_photo(blocks, is_8_bit_rgb):
            return ()
    return tuple(indices.tolist())


def _find_nonempty_channels(values: np.ndarray, is_8_bit_rgb: bool) -> np.ndarray:
    ranges = np.ptp(values, axis=0)
    if not is_8_bit_rgb or not ranges.all():  # Leakage would leave no channel constant.
        return np.flatnonzero(ranges > 0)
    is_green = (ranges[::2] < _MAX_GREEN_LEAKAGE_FRACTION * ranges[1]).all()
    if is_green and _compute_min_correlation(values[:, ::2]) >= _MIN_GREEN_LEAKAGE_CORRELATION:
        return np.array([1])
    return np.flatnonzero(ranges > _MAX_LEAKAGE_FRACTION * ranges.max())


def _find_overlay_blocks(sample: np.ndarray) -> np.ndarray:
    """Flag the blocks at and next to white overlays, which would correlate all channels."""
    is_white = (sample >= _MIN_WHITE_VALUE).all(axis=2, keepdims=True)
    is_overlay = _average_blocks(is_white)[..., 0] > 0
    is_overlay = cv2.dilate(is_overlay.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    return is_overlay & (is_white.mean() < _MAX_OVERLAY_FRACTION) & ~is_overlay.all()


def _flatten_valid_values(array: np.ndarray) -> np.ndarray:
    """Reshape to `(count, channels)`, without the rows that are NaN."""
    values = array.reshape(-1, array.shape[-1])
    return values[~np.isnan(values[:, 0])]


def _average_blocks(sample: np.ndarray) -> np.ndarray:
    block_size = _BLOCK_SIZE if min(sample.shape[:2]) >= 4 * _BLOCK_SIZE else 1
    height, width = np.array(sample.shape[:2]) // block_size
    cropped = sample[: height * block_size, : width * block_size].astype(np.float32)
    blocks = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    return blocks.reshape(height, width, -1)


def _compute_min_correlation(values: np.ndarray) -> float:
    """Compute the lowest correlation between two columns of `values`, or NaN if one is constant."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.corrcoef(values, rowvar=False).min()) if len(values) > 1 else np.nan


def _has_lut_colors(sample: np.ndarray) -> bool:
    """Test whether the colors of an 8-bit RGB image form one curve, as those of a LUT do."""
    min_count, max_count = _LUT_COLOR_COUNT_RANGE
    color_counts = Image.fromarray(sample).getcolors(max_count)
    if color_counts is None or len(color_counts) < min_count:
        return False
    colors = np.array([color for _, color in color_counts])
    curve = colors[np.argsort(colors @ _LUMINANCE_WEIGHTS)]
    length = np.abs(np.diff(curve, axis=0)).sum()
    return bool(length <= _MAX_LUT_LENGTH_RATIO * np.ptp(colors, axis=0).sum())


def _is_photo(blocks: np.ndarray, is_8_bit: bool) -> bool:
    """Test whether an RGB image has no stain's background, or the same detail in all channels."""
    percentiles = [1, _BACKGROUND_PERCENTILE, 100]
    low, background, high = np.percentile(_flatten_valid_values(blocks), percentiles, axis=0)
    is_flat = background - low < _MAX_BACKGROUND_SPREAD * (high - low)
    if is_8_bit and not (is_flat & (background < _MAX_BACKGROUND_LEVEL * high)).any():
        return True
    gradients = [_flatten_valid_values(np.diff(blocks, axis=axis)) for axis in (0, 1)]
    return _compute_min_correlation(np.concatenate(gradients)) >= _MIN_PHOTO_GRADIENT_CORRELATION
