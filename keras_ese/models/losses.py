"""Classification, box and shape losses of the detectors."""

from typing import TYPE_CHECKING

import tensorflow as tf

from keras_ese.layers.contour import (
    compute_box_scales,
    compute_radii,
    decode_outlines,
    project_outlines,
)
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.codec import Codec

if TYPE_CHECKING:
    from keras_ese.models.detectors.base import Candidates

# Scales the mean point error, a fraction of the box size, to the magnitude of the score losses.
POINT_LOSS_WEIGHT = 6.0


def normalize_by_global_count(total: tf.Tensor, *counts: tf.Tensor) -> tf.Tensor:
    """Compute this replica's contribution to a mean over the global batch.

    Args:
        total: This replica's scalar sum of losses.
        *counts: This replica's scalar counts. Each is summed over all replicas.

    Returns:
        `total` divided by the largest summed count, or by 1 if that is larger.
    """
    local_counts = tf.stack([tf.cast(count, tf.float32) for count in counts])
    context = tf.distribute.get_replica_context()
    global_counts = context.all_reduce("SUM", tf.stop_gradient(local_counts))
    return total / tf.maximum(tf.reduce_max(global_counts), 1)


def compute_cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Compute the elementwise binary cross-entropy, for targets from 0 to 1."""
    return tf.nn.softplus(logits) - logits * targets


def compute_focal_loss(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Compute the elementwise focal loss (Lin et al. 2017), with alpha 0.25 and gamma 2."""
    return (0.75 - 0.5 * targets) * compute_quality_focal_loss(logits, targets)


def compute_quality_focal_loss(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Compute the elementwise quality focal loss (Li et al. 2020), for targets from 0 to 1."""
    return compute_cross_entropy(logits, targets) * tf.square(tf.sigmoid(logits) - targets)


def compute_smooth_l1_loss(errors: tf.Tensor, beta: float = 1 / 9) -> tf.Tensor:
    """Compute the elementwise smooth L1 loss, which is quadratic for errors below `beta`."""
    magnitudes = tf.abs(errors)
    return tf.where(magnitudes < beta, magnitudes**2 / (2 * beta), magnitudes - beta / 2)


def compute_polar_iou_loss(radii: tf.Tensor, target_radii: tf.Tensor) -> tf.Tensor:
    """Compute the negative log of the ray-wise IoU (PolarMask).

    Args:
        radii: `(n, rays)`.
        target_radii: `(n, rays)`, cast from the same origins.

    Returns:
        Losses of shape `(n,)`.
    """
    unions = tf.reduce_sum(tf.maximum(radii, target_radii), axis=1)
    intersections = tf.reduce_sum(tf.minimum(radii, target_radii), axis=1)
    return tf.math.log(unions / tf.maximum(intersections, 1e-3 * unions))


def compute_shape_loss(
    loss_name: str, codec: Codec, candidates: Candidates, targets: InstanceTargets
) -> tf.Tensor:
    """Compute the loss on each candidate's center and shape.

    Args:
        loss_name: `"points"` for the L1 error of the decoded points, `"coefficients"` for the
            squared error of the coefficients (ESE-Seg, section 3.3), or `"polar_iou"`, which
            requires the radial signature.
        codec: The codec that decodes the candidates.
        candidates: `n` predictions.
        targets: The `n` matched instances, in the same order.

    Returns:
        Losses of shape `(n,)`.
    """
    inverse_sizes = 1 / (targets.boxes[:, 2:] - targets.boxes[:, :2] + 2)
    center_errors = (candidates.centers - targets.centers) * inverse_sizes
    if loss_name == "points":
        outlines = candidates.decode_outlines(codec)
        point_errors = tf.reduce_mean(tf.abs(outlines - targets.signatures), axis=2) * inverse_sizes
        errors = point_errors + 0.25 * tf.abs(center_errors)
        return POINT_LOSS_WEIGHT * tf.reduce_mean(errors, axis=1)
    scales = compute_box_scales(codec, targets.boxes)
    if loss_name == "coefficients":
        target_coefficients = project_outlines(codec, targets.signatures, targets.centers, scales)
        losses = tf.reduce_sum(tf.square(candidates.coefficients - target_coefficients), axis=1)
    else:
        outlines = decode_outlines(codec, targets.centers, scales, candidates.coefficients)
        losses = compute_polar_iou_loss(
            compute_radii(outlines, targets.centers),
            compute_radii(targets.signatures, targets.centers),
        )
    return losses + tf.reduce_sum(tf.square(center_errors), axis=1)
