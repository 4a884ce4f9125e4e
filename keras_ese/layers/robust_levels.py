"""`keras_ese.inference.robust_levels` as tensor ops that convert to OpenVINO and ONNX.

Masks are float32 tensors of zeros and ones.
"""

import tensorflow as tf

from keras_ese.inference import robust_levels as constants
from keras_ese.inference.model_info import InputScaling


def measure_robust_levels(pixels: tf.Tensor, scaling: InputScaling) -> tf.Tensor:
    """Return the `(2,)` low and high level of `(height, width, 1 or 3)` pixels of any dtype."""
    sample = _sample_pixels(pixels, scaling, (0, 0))
    values = _reduce_channels(sample, scaling.channels)
    neighbor_values = tf.stack(
        [
            _reduce_channels(_sample_pixels(pixels, scaling, offset), scaling.channels)
            for offset in constants.NEIGHBOR_OFFSETS
        ]
    )

    is_imaged = 1 - _find_zero_margin(values)
    max_value = tf.reduce_max(values)
    is_maximum = _to_mask(values >= max_value)
    maximum_count = tf.reduce_sum(is_maximum)
    has_saturation = (maximum_count >= constants.MIN_REGION_SAMPLE_COUNT) & (
        maximum_count <= constants.MAX_SATURATED_FRACTION * tf.reduce_sum(is_imaged)
    )
    is_valid = is_imaged * (1 - is_maximum * _to_mask(has_saturation))
    p1, p25, p50, p90 = _compute_percentiles(values, is_valid, [1, 25, 50, 90])
    low_level = p1
    if scaling.channels == 3:
        low_level = _compute_percentiles(tf.reduce_min(sample, axis=2), is_valid, [1])[0]

    step = tf.reduce_min(tf.where(values > p25, values, max_value)) - p25
    half_step = tf.minimum(step / 2, constants.MAX_STEP_FRACTION * (max_value - p1))
    min_dark_contrast = tf.maximum(
        constants.DARK_OBJECT_SKEW * (p90 - p50), constants.DARK_OBJECT_HALF_STEPS * half_step
    )
    threshold = p25 - p1 + constants.FOREGROUND_SPREAD_FACTOR * tf.maximum(p25 - p1, half_step)
    max_contrasts = constants.MAX_NEIGHBOR_CONTRAST_RATIO * (tf.reduce_min(neighbor_values, 0) - p1)
    contrasts = tf.nn.relu(tf.minimum(values - p1, max_contrasts))
    is_bright = _to_mask(contrasts > threshold) * _to_mask(p50 - p1 <= min_dark_contrast)
    is_textured = is_bright * _to_mask(tf.reduce_min(tf.abs(neighbor_values - values), 0) > 0)
    is_foreground = _select_nonempty(is_textured, _select_nonempty(is_bright, is_valid))

    contrasts *= _exclude_outliers(contrasts, is_foreground)
    ratios = contrasts / tf.maximum(tf.reduce_max(contrasts), 1e-30)
    weights = ratios**constants.LEHMER_EXPONENT
    lehmer_mean = tf.reduce_sum(weights * contrasts) / tf.maximum(tf.reduce_sum(weights), 1)
    high_level = p1 + constants.LEHMER_GAIN * lehmer_mean
    is_integer = (max_value > 1) & (tf.reduce_max(sample - tf.floor(sample)) <= 0)
    is_empty = is_integer & (high_level - low_level < constants.MIN_INTEGER_RANGE)
    high_level = tf.where(is_empty, low_level + constants.EMPTY_IMAGE_RANGE, high_level)
    return tf.stack([low_level, high_level])


def _sample_pixels(pixels: tf.Tensor, scaling: InputScaling, offset: tuple[int, int]) -> tf.Tensor:
    shape = tf.shape(pixels)
    if scaling.long_side:
        scaled_side = constants.SAMPLE_STRIDE * tf.maximum(shape[0], shape[1])
        stride = tf.maximum((scaled_side + scaling.long_side // 2) // scaling.long_side, 1)
    else:
        stride = max(1, int(constants.SAMPLE_STRIDE / scaling.scale + 0.5))
    # Gathers, because ONNX conversion requires a slice's stride to be constant.
    for axis in (0, 1):
        indices = tf.range(0, shape[axis], stride) + offset[axis]
        pixels = tf.gather(pixels, tf.minimum(tf.maximum(indices, 0), shape[axis] - 1), axis=axis)
    return tf.cast(pixels, tf.float32)


def _reduce_channels(sample: tf.Tensor, channels: int) -> tf.Tensor:
    if channels == 1:
        return tf.reduce_sum(sample, axis=2) / tf.cast(tf.shape(sample)[2], tf.float32)
    return tf.reduce_max(sample, axis=2)


def _find_zero_margin(values: tf.Tensor) -> tf.Tensor:
    is_zero = _to_mask(tf.equal(values, 0))
    transition_count = tf.reduce_sum(tf.abs(is_zero - tf.concat([is_zero[:1], is_zero[:-1]], 0)))
    transition_count += tf.reduce_sum(
        tf.abs(is_zero - tf.concat([is_zero[:, :1], is_zero[:, :-1]], 1))
    )
    max_count = constants.MAX_MARGIN_TRANSITION_RATIO * tf.reduce_sum(1 - is_zero)
    return is_zero * _to_mask(transition_count < max_count)


def _exclude_outliers(contrasts: tf.Tensor, is_foreground: tf.Tensor) -> tf.Tensor:
    reference = _compute_percentiles(contrasts, is_foreground, [constants.REFERENCE_PERCENTILE])[0]
    is_outlier = _to_mask(contrasts > constants.OUTLIER_FACTOR * reference)[None, :, :, None]
    is_near_outlier = tf.nn.max_pool2d(is_outlier, constants.OUTLIER_DILATION_SIZE, 1, "SAME")
    is_inlier = is_foreground * (1 - tf.squeeze(is_near_outlier, [0, 3]))
    is_minority = 2 * tf.reduce_sum(is_inlier) < tf.reduce_sum(is_foreground)
    return tf.where(is_minority, is_foreground, is_inlier)


def _to_mask(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, tf.float32)


def _select_nonempty(mask: tf.Tensor, fallback_mask: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reduce_sum(mask) >= constants.MIN_REGION_SAMPLE_COUNT, mask, fallback_mask)


def _compute_percentiles(
    values: tf.Tensor, mask: tf.Tensor, percents: list[int]
) -> list[tf.Tensor]:
    selected_indices = tf.reshape(tf.where(tf.reshape(mask, [-1]) > 0), [-1])
    positions = constants.SAMPLE_POSITIONS * tf.cast(tf.size(selected_indices), tf.float32)
    indices = tf.gather(selected_indices, tf.cast(positions, tf.int32))
    # OpenVINO's top-k is many times faster with a static element count.
    count = constants.PERCENTILE_SAMPLE_COUNT
    selected = tf.reshape(tf.gather(tf.reshape(values, [-1]), indices), [count])
    ranks = [count - 1 - percent * count // 100 for percent in percents]
    descending = tf.math.top_k(selected, max(ranks) + 1).values
    return [descending[rank] for rank in ranks]
