"""The levels of `intensity="robust"`, which depend on neither artifacts nor empty area.

`keras_ese.layers.robust_levels` has the same computation as tensor ops.
"""

import cv2
import numpy as np

# The distance between samples, in pixels of the network input.
SAMPLE_STRIDE = 4
# Percentiles are computed from this many samples.
PERCENTILE_SAMPLE_COUNT = 4096
# Their positions, from 0 to 1. Steps of the golden ratio cannot align with the image's columns.
SAMPLE_POSITIONS = np.sort(np.arange(PERCENTILE_SAMPLE_COUNT) * 0.6180339887 % 1).astype(np.float32)
# Zeros are a margin if the samples have fewer zero/nonzero transitions than this per nonzero one.
# A background of zeros has more, because it surrounds every object.
MAX_MARGIN_TRANSITION_RATIO = 0.1
# Fewer samples than this are neither a saturated region nor a foreground.
MIN_REGION_SAMPLE_COUNT = 3
# If more of the samples than this have the maximum value, it is the background's value.
MAX_SATURATED_FRACTION = 0.25
# The foreground threshold is this many times `p25 - p1` above the 25th percentile, `p25`. For
# Gaussian noise, that is 6 standard deviations above the mean.
FOREGROUND_SPREAD_FACTOR = 4.0
# `p25 - p1` is at least half a quantization step, or this fraction of the range if that is less.
MAX_STEP_FRACTION = 0.025
# Objects are darker than the background if `p50 - p1` exceeds `p90 - p50` by the first factor,
# and half a quantization step by the second.
DARK_OBJECT_SKEW = 3.0
DARK_OBJECT_HALF_STEPS = 10.0
# Optical blur limits the contrast of a pixel to about this multiple of its diagonal neighbors'.
# Samples are capped there, which removes thin lines and text.
MAX_NEIGHBOR_CONTRAST_RATIO = 1.3
# The `(row, column)` offsets of those neighbors, in pixels of the image.
NEIGHBOR_OFFSETS = ((-1, -1), (-1, 1), (1, -1), (1, 1))
# An outlier's contrast exceeds that of this percentile of the foreground by `OUTLIER_FACTOR`.
REFERENCE_PERCENTILE = 85
OUTLIER_FACTOR = 3.0
# The side of the square of samples that is excluded around each outlier, for its blurred edge.
OUTLIER_DILATION_SIZE = 5
# The exponent of the Lehmer mean that gives the high level. Like a high percentile of the
# foreground, it is near the maximum, but it varies less with the position of the samples.
LEHMER_EXPONENT = 3
# The factor that makes the high level about equal to that of `"stretch"` in a typical image.
LEHMER_GAIN = 1.4
# An integer image whose levels differ by less than this has only quantization steps and JPEG
# blocks. Its levels differ by `EMPTY_IMAGE_RANGE` instead, so that those are not amplified.
MIN_INTEGER_RANGE = 8.0
EMPTY_IMAGE_RANGE = 255.0


def measure_robust_levels(pixels: np.ndarray, resize_factor: float, channels: int) -> np.ndarray:
    """Measure the background's lowest intensity and the foreground's highest.

    Args:
        pixels: The image, of shape `(height, width, 1 or 3)`.
        resize_factor: The ratio of the network input's size to the image's.
        channels: The channel count of the network input.

    Returns:
        The low and the high level, as a float32 array of shape `(2,)`.
    """
    stride = max(1, int(round(SAMPLE_STRIDE / resize_factor, 9) + 0.5))
    sample = _sample_pixels(pixels, stride, (0, 0))
    values = _reduce_channels(sample, channels)
    neighbor_samples = (_sample_pixels(pixels, stride, offset) for offset in NEIGHBOR_OFFSETS)
    neighbor_values = np.stack([_reduce_channels(it, channels) for it in neighbor_samples])

    is_imaged = ~_find_zero_margin(values)
    max_value = values.max()
    is_maximum = values == max_value
    max_saturated_count = MAX_SATURATED_FRACTION * is_imaged.sum()
    has_saturation = MIN_REGION_SAMPLE_COUNT <= is_maximum.sum() <= max_saturated_count
    is_valid = is_imaged & ~is_maximum if has_saturation else is_imaged
    p1, p25, p50, p90 = _compute_percentiles(values, is_valid, [1, 25, 50, 90])
    low_level = p1 if channels == 1 else _compute_percentiles(sample.min(axis=-1), is_valid, [1])[0]

    step = np.where(values > p25, values, max_value).min() - p25
    half_step = min(step / 2, MAX_STEP_FRACTION * (max_value - p1))
    min_dark_contrast = max(DARK_OBJECT_SKEW * (p90 - p50), DARK_OBJECT_HALF_STEPS * half_step)
    threshold = p25 - p1 + FOREGROUND_SPREAD_FACTOR * max(p25 - p1, half_step)
    max_contrasts = MAX_NEIGHBOR_CONTRAST_RATIO * (neighbor_values.min(axis=0) - p1)
    contrasts = np.minimum(values - p1, max_contrasts).clip(0)
    is_bright = (contrasts > threshold) & (p50 - p1 <= min_dark_contrast)
    # A sample that equals a neighbor may be in an overlay or a saturated region.
    is_textured = is_bright & (neighbor_values != values).all(axis=0)
    is_foreground = _select_nonempty(is_textured, _select_nonempty(is_bright, is_valid))

    reference = _compute_percentiles(contrasts, is_foreground, [REFERENCE_PERCENTILE])[0]
    is_outlier = contrasts > OUTLIER_FACTOR * reference
    kernel = np.ones((OUTLIER_DILATION_SIZE,) * 2, np.uint8)
    is_inlier = is_foreground & (cv2.dilate(is_outlier.view(np.uint8), kernel) == 0)
    # Outliers that adjoin most of the foreground are the centers of the objects.
    if 2 * is_inlier.sum() < is_foreground.sum():
        is_inlier = is_foreground

    contrasts = contrasts[is_inlier]
    weights = (contrasts / max(contrasts.max(), 1e-30)) ** LEHMER_EXPONENT
    high_level = p1 + LEHMER_GAIN * (weights * contrasts).sum() / max(weights.sum(), 1)
    is_integer = max_value > 1 and (sample == np.floor(sample)).all()
    if is_integer and high_level - low_level < MIN_INTEGER_RANGE:
        high_level = low_level + EMPTY_IMAGE_RANGE
    return np.array([low_level, high_level], np.float32)


def _sample_pixels(pixels: np.ndarray, stride: int, offset: tuple[int, int]) -> np.ndarray:
    """Return every `stride`-th pixel as float32, on a grid that is shifted by `offset`."""
    rows, columns = (np.arange(0, pixels.shape[axis], stride) + offset[axis] for axis in (0, 1))
    return pixels[rows.clip(0, len(pixels) - 1)].take(columns, 1, mode="clip").astype(np.float32)


def _reduce_channels(sample: np.ndarray, channels: int) -> np.ndarray:
    if channels == 1:
        return sample.sum(axis=-1) / np.float32(sample.shape[-1])
    return sample.max(axis=-1)


def _find_zero_margin(values: np.ndarray) -> np.ndarray:
    """Flag the zeros of `values` if they are padding, and nothing if they are background."""
    is_zero = values == 0
    transition_count = (is_zero[1:] != is_zero[:-1]).sum()
    transition_count += (is_zero[:, 1:] != is_zero[:, :-1]).sum()
    return is_zero & (transition_count < MAX_MARGIN_TRANSITION_RATIO * (~is_zero).sum())


def _select_nonempty(mask: np.ndarray, fallback_mask: np.ndarray) -> np.ndarray:
    """Return `mask`, or `fallback_mask` if `mask` has too few samples to be a region."""
    return mask if mask.sum() >= MIN_REGION_SAMPLE_COUNT else fallback_mask


def _compute_percentiles(values: np.ndarray, mask: np.ndarray, percents: list[int]) -> np.ndarray:
    selected = values[mask]
    indices = (SAMPLE_POSITIONS * np.float32(len(selected))).astype(np.int32)
    return np.sort(selected[indices])[np.array(percents) * PERCENTILE_SAMPLE_COUNT // 100]
