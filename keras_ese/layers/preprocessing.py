"""Resizing, intensity normalization and padding of an image, as tensor ops."""

import tensorflow as tf

from keras_ese.inference.model_info import (
    BIT_DEPTH_MAX_VALUES,
    INTENSITY_LIMITS,
    LEVEL_SAMPLE_GRID_SIZE,
    LEVEL_TAIL_FRACTIONS,
    LOW_PERCENTILE_STRIDE,
    InputScaling,
)
from keras_ese.layers.overlays import erase_overlays
from keras_ese.layers.robust_levels import measure_robust_levels


def preprocess_image(
    pixels: tf.Tensor, levels: tf.Tensor, scaling: InputScaling, size_multiple: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Resize, normalize and pad an image for the network.

    Args:
        pixels: `(height, width, channels)`, of any numeric dtype.
        levels: The intensities that map to 0 and 1, or NaNs to measure them, with the shape
            `scaling.levels_shape`.
        scaling: The model's input size, channel count and intensity mode.
        size_multiple: The right and bottom edges are padded to a multiple of this many pixels.

    Returns:
        `(images, size, padded_size)`: a float32 batch of one image, and its `(height, width)`
        before and after padding.
    """
    size = tf.shape(pixels)[:2]
    levels = tf.where(tf.math.is_nan(levels), measure_levels(pixels, scaling), levels)
    levels = tf.identity(levels, name="resolved_levels")  # A runtime may split the graph here.
    image = tf.expand_dims(pixels, 0)
    if scaling.channels > 1:  # After the resize, this would cost OpenVINO two transposes.
        image = _convert_channels(image, scaling.channels)
        image.set_shape((1, None, None, scaling.channels))
    if scaling.long_side or scaling.scale != 1:
        size = _compute_resized_size(size, scaling)
        image = tf.raw_ops.ResizeBilinear(images=image, size=size, half_pixel_centers=True)
    image = _convert_channels(tf.cast(image, tf.float32), scaling.channels)
    if scaling.per_channel:
        plane_scaling = scaling.create_plane_scaling()
        planes = [
            _normalize_image(image[..., index : index + 1], levels[:, index], size, plane_scaling)
            for index in range(scaling.channels)
        ]
        image = tf.concat(planes, axis=3)
    else:
        image = _normalize_image(image, levels, size, scaling)
    padding = (size + size_multiple - 1) // size_multiple * size_multiple - size
    image = tf.pad(image, [[0, 0], [0, padding[0]], [0, padding[1]], [0, 0]])
    image.set_shape((1, None, None, scaling.channels))
    return image, size, size + padding


def measure_levels(pixels: tf.Tensor, scaling: InputScaling) -> tf.Tensor:
    """Measure the intensities that map to 0 and 1, as `InputScaling.measure_levels` does.

    Args:
        pixels: `(height, width, channels)`, of any numeric dtype.
        scaling: The model's channel count and intensity mode.

    Returns:
        A float32 tensor of shape `scaling.levels_shape`.
    """
    if scaling.per_channel:
        planes = [pixels[..., index : index + 1] for index in range(scaling.channels)]
        plane_scaling = scaling.create_plane_scaling()
        return tf.stack([measure_levels(plane, plane_scaling) for plane in planes], axis=1)
    if scaling.intensity == "robust":
        return measure_robust_levels(pixels, scaling)
    grid_size = LEVEL_SAMPLE_GRID_SIZE
    rows, columns = (tf.range(grid_size) * tf.shape(pixels)[axis] // grid_size for axis in (0, 1))
    indices = tf.reshape(rows[:, None] * tf.shape(pixels)[1] + columns, (1, grid_size, grid_size))
    sample = tf.cast(tf.gather(tf.reshape(pixels, (-1, tf.shape(pixels)[2])), indices), tf.float32)
    if scaling.intensity == "fixed":
        sample_max = tf.reduce_max(sample)
        max_values = tf.constant(BIT_DEPTH_MAX_VALUES)
        fallback = tf.maximum(sample_max, BIT_DEPTH_MAX_VALUES[-1])
        high_level = tf.reduce_min(tf.where(sample_max <= max_values, max_values, fallback))
        return tf.stack([0.0, high_level])
    # OpenVINO's top-k is many times faster with a static element count.
    value_count = grid_size**2 * scaling.channels
    values = tf.reshape(_convert_channels(sample, scaling.channels), [value_count])
    strided_values = values[::LOW_PERCENTILE_STRIDE]
    low_rank = 1 + int(LEVEL_TAIL_FRACTIONS[0] * strided_values.shape[0])
    high_rank = 1 + int(LEVEL_TAIL_FRACTIONS[1] * value_count)
    low_level = -tf.math.top_k(-strided_values, low_rank).values[-1]
    high_level = tf.math.top_k(values, high_rank).values[-1]
    return tf.stack([low_level, high_level])


def _normalize_image(
    image: tf.Tensor, levels: tf.Tensor, size: tf.Tensor, scaling: InputScaling
) -> tf.Tensor:
    """Map the `(2,)` levels to 0 and 1 in a batch of one image of `(height, width)` `size`."""
    level_range = levels[1] - levels[0]
    gain = 1 / tf.where(level_range > 0, level_range, tf.maximum(tf.abs(levels[0]), 1))
    if scaling.intensity != "robust":
        return tf.clip_by_value((image - levels[0]) * gain, *INTENSITY_LIMITS)
    # OpenVINO would run these ops 20 times slower with the channel axis as the last axis.
    rows = tf.reshape(image, [size[0], -1])
    # A margin of zeros is raised to the background level, which equals the network's padding.
    rows += tf.cast(tf.equal(rows, 0), tf.float32) * tf.nn.relu(levels[0])
    rows = (rows - levels[0]) * gain
    rows = tf.clip_by_value(erase_overlays(rows, scaling.channels), *INTENSITY_LIMITS)
    return tf.reshape(rows, [1, size[0], size[1], scaling.channels])


def _compute_resized_size(size: tf.Tensor, scaling: InputScaling) -> tf.Tensor:
    size = tf.cast(size, tf.float32)
    if scaling.long_side:
        # Not `long_side / max`: OpenVINO swaps the operands of a constant divided by a maximum.
        size = size / tf.reduce_max(size) * scaling.long_side
    else:
        size = size * scaling.scale
    return tf.maximum(tf.cast(size + 0.5, tf.int32), 1)


def _convert_channels(image: tf.Tensor, channels: int) -> tf.Tensor:
    """Convert a batch of one image to `channels` channels, by averaging or by broadcasting."""
    if image.shape[-1] == channels:
        return image
    shape = tf.shape(image)
    if channels > 1:
        return tf.broadcast_to(image, [1, shape[1], shape[2], channels])
    # A matrix-vector product is several times faster than a mean over the last axis.
    weights = tf.fill([shape[3], 1], 1 / tf.cast(shape[3], tf.float32))
    return tf.reshape(tf.reshape(image, [-1, shape[3]]) @ weights, [1, shape[1], shape[2], 1])
