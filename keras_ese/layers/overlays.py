"""Removal of scale bars, saturated columns and other pixels that have one isolated value."""

import tensorflow as tf

# The maximum is isolated if every other value is below this fraction of it. A saturated object
# has no such gap, because optical blur gives its edge all intermediate values.
_MAX_SECOND_VALUE_RATIO = 0.8
_MAX_OVERLAY_AREA_FRACTION = 0.03
# Above this mean, the background is not near 0, so an overlay that is set to 0 would be an object.
_MAX_MEAN_INTENSITY = 0.35


def erase_overlays(rows: tf.Tensor, channels: int) -> tf.Tensor:
    """Erase the pixels at the maximum, if it exceeds 1 and is isolated from all other values.

    Each such pixel gets the value of its left neighbor, which closes a column through an object,
    or 0 if that neighbor is erased too.

    Args:
        rows: `(height, width * channels)`, the image, normalized but not clipped.
        channels: The channel count of the image.
    """
    max_value = tf.reduce_max(rows)
    is_maximum = tf.cast(rows >= max_value, tf.float32)
    erased = rows - is_maximum * max_value
    has_overlay = (
        (max_value > 1)
        & (tf.reduce_max(erased) < _MAX_SECOND_VALUE_RATIO * max_value)
        & (tf.reduce_mean(is_maximum) < _MAX_OVERLAY_AREA_FRACTION)
        & (tf.reduce_mean(erased) < _MAX_MEAN_INTENSITY)
    )
    left_neighbors = tf.concat([erased[:, :channels], erased[:, :-channels]], axis=1)
    return rows + is_maximum * tf.cast(has_overlay, tf.float32) * (left_neighbors - max_value)
