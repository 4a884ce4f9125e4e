"""The contour refinement loss, computed on the detector's own predicted outlines.

All outlines are planar, `(instances, 2, points)`, in network pixels.
"""

import tensorflow as tf

from keras_ese.layers.snap import SnapOutput
from keras_ese.models.targets import InstanceTargets

_OFFSET_LOSS_WEIGHT = 25.0
_QUALITY_LOSS_WEIGHT = 0.5


def jitter_outlines(outlines: tf.Tensor, box_sizes: tf.Tensor) -> tf.Tensor:
    """Randomly scale and shift outlines, to simulate the larger errors on unseen images.

    Args:
        outlines: `(instances, 2, points)`.
        box_sizes: `(instances, 2)` widths and heights, to which the shifts are proportional.
    """
    centers = tf.reduce_mean(outlines, axis=2, keepdims=True)
    stretch, shift = tf.unstack(tf.random.normal([2, tf.shape(outlines)[0], 2, 1]))
    return outlines + 0.04 * stretch * (outlines - centers) + 0.015 * shift * box_sizes[..., None]


def compute_snap_loss(snap_output: SnapOutput, targets: InstanceTargets, stride: int) -> tf.Tensor:
    """Compute the loss on the predicted offsets and quality, summed over instances.

    Args:
        snap_output: The refinement of `n` outlines.
        targets: The `n` matched instances, in the same order.
        stride: The refinement field's stride.
    """
    sizes = tf.sqrt(targets.areas)[:, None]
    # The field at a point has little information about an edge farther away than this.
    max_offsets = 2 * stride + 0.1 * sizes
    errors = []
    for step in snap_output.steps:
        vectors = compute_vectors_to_outlines(step.outlines, targets.outlines)
        target_offsets = tf.reduce_sum(vectors * step.normals, axis=1)
        target_offsets = tf.clip_by_value(target_offsets, -max_offsets, max_offsets)
        errors.append(tf.abs(step.offsets - target_offsets))
    offset_losses = tf.reduce_mean(tf.add_n(errors) / len(errors) / (sizes + 4 * stride), axis=1)
    # An outline contributes to AP in proportion to how far its IoU exceeds 0.5.
    ious = estimate_ious(tf.stop_gradient(snap_output.outlines), targets)
    quality_losses = tf.nn.sigmoid_cross_entropy_with_logits(
        labels=tf.nn.relu(2 * ious - 1), logits=snap_output.quality_logits
    )
    return tf.reduce_sum(
        _OFFSET_LOSS_WEIGHT * offset_losses + _QUALITY_LOSS_WEIGHT * quality_losses
    )


def compute_vectors_to_outlines(points: tf.Tensor, outlines: tf.Tensor) -> tf.Tensor:
    """Compute the vector from each point to the nearest position on its instance's outline.

    Args:
        points: `(instances, 2, points)`.
        outlines: `(instances, 2, vertices)`, evenly spaced.

    Returns:
        Vectors with the shape of `points`.
    """
    centers = tf.reduce_mean(outlines, axis=2, keepdims=True)
    points, outlines = points - centers, outlines - centers
    # The vertex v that minimizes |p - v|² maximizes p·v - |v|²/2, which is one matrix product.
    squared_norms = tf.reduce_sum(tf.square(outlines), axis=1, keepdims=True)
    augmented_vertices = tf.concat([outlines, -0.5 * squared_norms], axis=1)
    augmented_points = tf.concat([points, tf.ones_like(points[:, :1])], axis=1)
    similarities = tf.matmul(augmented_points, augmented_vertices, transpose_a=True)
    nearest_indices = tf.argmax(similarities, axis=2, output_type=tf.int32)
    # Project onto the tangent at that vertex, up to half an edge in either direction.
    half_edges = (tf.roll(outlines, -1, axis=2) - tf.roll(outlines, 1, axis=2)) / 4
    vertices = tf.gather(outlines, nearest_indices, axis=2, batch_dims=1)
    half_edges = tf.gather(half_edges, nearest_indices, axis=2, batch_dims=1)
    projections = tf.reduce_sum((points - vertices) * half_edges, axis=1, keepdims=True)
    projections /= tf.reduce_sum(tf.square(half_edges), axis=1, keepdims=True) + 1e-9
    return vertices + tf.clip_by_value(projections, -1, 1) * half_edges - points


def estimate_ious(outlines: tf.Tensor, targets: InstanceTargets) -> tf.Tensor:
    """Estimate the `(instances,)` IoUs of outlines with the targets in the same rows.

    The area between two outlines is approximated as their mean distance times the perimeter.
    """
    ground_truth = targets.outlines
    forward = compute_vectors_to_outlines(outlines, ground_truth)
    backward = compute_vectors_to_outlines(ground_truth[..., ::2], outlines)
    distances = [
        tf.reduce_mean(tf.norm(vectors, axis=1), axis=1) for vectors in (forward, backward)
    ]
    mean_distances = tf.add_n(distances) / 2
    edges = tf.roll(ground_truth, 1, axis=2) - ground_truth
    perimeters = tf.reduce_sum(tf.norm(edges, axis=1), axis=1)
    return tf.exp(-mean_distances * perimeters / targets.areas)
