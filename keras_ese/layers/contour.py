"""The shape codec as tensor ops.

In the graph, outlines are planar: `(instances, 2, points)`, all x and then all y. On a CPU,
arithmetic along a long last axis is several times faster than along `(x, y)` pairs.
"""

import numpy as np
import tensorflow as tf

from keras_ese.shapes.codec import Codec
from keras_ese.shapes.signatures import compute_ray_directions


def decode_outlines(
    codec: Codec, centers: tf.Tensor, scales: tf.Tensor, coefficients: tf.Tensor
) -> tf.Tensor:
    """Decode outlines as `center + scale * (mean + coefficients @ basis)`.

    Args:
        codec: The codec that supplies the mean and the basis.
        centers: `(instances, 2)`, in pixels.
        scales: `(instances, 2)`, in pixels.
        coefficients: `(instances, codec.num_coefficients)`.

    Returns:
        Planar outlines of shape `(instances, 2, codec.num_points)`.
    """
    basis = codec.basis.transpose(0, 2, 1).reshape(codec.num_coefficients, -1)
    shapes = tf.nn.bias_add(tf.matmul(coefficients, basis), codec.mean.T.ravel())
    return centers[..., None] + scales[..., None] * tf.reshape(shapes, (-1, 2, codec.num_points))


def project_outlines(
    codec: Codec, outlines: tf.Tensor, centers: tf.Tensor, scales: tf.Tensor
) -> tf.Tensor:
    """Project outlines onto the codec's basis: the least-squares inverse of `decode_outlines`.

    Args:
        codec: The codec that supplies the mean and the projection matrix.
        outlines: `(instances, 2, codec.num_points)`, in pixels.
        centers: `(instances, 2)`, in pixels.
        scales: `(instances, 2)`, in pixels.

    Returns:
        Coefficients of shape `(instances, codec.num_coefficients)`.
    """
    shapes = (outlines - centers[..., None]) / scales[..., None]
    shapes = tf.reshape(shapes, (-1, 2 * codec.num_points)) - codec.mean.T.ravel()
    projection = codec.projection.reshape(codec.num_points, 2, -1).transpose(1, 0, 2)
    return tf.matmul(shapes, projection.reshape(2 * codec.num_points, -1).astype(np.float32))


def compute_outline_boxes(outlines: tf.Tensor) -> tf.Tensor:
    """Compute the `(instances, 4)` boxes `(x0, y0, x1, y1)` of planar outlines."""
    return tf.concat([tf.reduce_min(outlines, axis=2), tf.reduce_max(outlines, axis=2)], axis=1)


def compute_box_scales(codec: Codec, boxes: tf.Tensor) -> tf.Tensor:
    """Compute the codec's scales from `(instances, 4)` boxes.

    Returns:
        `(instances, 2)`: the box diagonal in both columns for the `"radial"` signature, and the
        box width and height for the other signatures.
    """
    sizes = tf.maximum(boxes[:, 2:] - boxes[:, :2], 1e-3)
    if codec.signature == "radial":
        return tf.sqrt(tf.matmul(tf.square(sizes), tf.ones((2, 2))))
    return sizes


def compute_radii(outlines: tf.Tensor, centers: tf.Tensor) -> tf.Tensor:
    """Compute the signed radii of outlines whose points lie on evenly spaced rays.

    Args:
        outlines: `(instances, 2, rays)`.
        centers: `(instances, 2)`, the origins of the rays.

    Returns:
        Radii of shape `(instances, rays)`, in pixels.
    """
    directions = compute_ray_directions(outlines.shape[-1]).T.astype(np.float32)
    return tf.reduce_sum((outlines - centers[..., None]) * directions, axis=1)
