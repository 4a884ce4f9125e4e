"""Non-maximum suppression (NMS) by box IoU or by mask IoU."""

import numpy as np
import tensorflow as tf

from keras_ese.shapes.signatures import compute_ray_directions

# Two candidates are duplicates above the first IoU if their classes match, and above the second
# regardless of class.
_SAME_CLASS_IOU_THRESHOLD = 0.5
_ANY_CLASS_IOU_THRESHOLD = 0.85
_CLASS_OFFSET_PIXELS = 8192
# Mask IoU is estimated only for pairs whose box IoU exceeds this.
_MIN_PAIR_BOX_IOU = 0.2
# A mask is sampled on about this many rays, at fractions of each radius that represent rings of
# equal area.
_SAMPLED_RAY_COUNT = 18
_SAMPLED_RADIUS_FRACTIONS = np.sqrt(np.array([1, 3, 5], np.float32) / 6)


def apply_box_nms(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    labels: tf.Tensor,
    num_classes: int,
    max_detections: tf.Tensor,
) -> tf.Tensor:
    """Apply class-aware NMS, and then class-agnostic NMS with a higher IoU threshold.

    Args:
        boxes: `(n, 4)`, in pixels.
        scores: `(n,)`.
        labels: `(n,)` class indices.
        num_classes: The number of classes.
        max_detections: The maximum number of indices to return.

    Returns:
        The indices of the kept candidates, by descending score.
    """
    nms = tf.image.non_max_suppression
    if num_classes == 1:
        return nms(boxes, scores, max_detections, _SAME_CLASS_IOU_THRESHOLD)
    # Class-aware NMS in one call: after this offset, boxes of different classes have IoU 0.
    offset_boxes = boxes + tf.cast(labels, tf.float32)[:, None] * _CLASS_OFFSET_PIXELS
    kept_indices = nms(offset_boxes, scores, max_detections, _SAME_CLASS_IOU_THRESHOLD)
    boxes, scores = tf.gather(boxes, kept_indices), tf.gather(scores, kept_indices)
    return tf.gather(kept_indices, nms(boxes, scores, max_detections, _ANY_CLASS_IOU_THRESHOLD))


def apply_mask_nms(
    centers: tf.Tensor,
    radii: tf.Tensor,
    boxes: tf.Tensor,
    scores: tf.Tensor,
    labels: tf.Tensor,
    max_detections: tf.Tensor,
) -> tf.Tensor:
    """Apply class-aware NMS by the estimated IoU of star-convex masks.

    Args:
        centers: `(n, 2)` ray origins, in pixels.
        radii: `(n, rays)`, in pixels.
        boxes: `(n, 4)`, in pixels.
        scores: `(n,)`.
        labels: `(n,)` class indices.
        max_detections: The maximum number of indices to return.

    Returns:
        The indices of the kept candidates, by descending score.
    """
    is_pair = compute_box_ious(boxes[:, None], boxes) > _MIN_PAIR_BOX_IOU
    is_pair &= labels[:, None] == labels
    pairs = tf.where(is_pair)
    first, second = tf.unstack(pairs, axis=1)
    ious = _estimate_mask_ious(centers, radii, first, second)
    iou_matrix = tf.scatter_nd(pairs, ious, tf.shape(is_pair, tf.int64))
    return tf.image.non_max_suppression_overlaps(
        iou_matrix, scores, max_detections, _SAME_CLASS_IOU_THRESHOLD
    )


def _estimate_mask_ious(
    centers: tf.Tensor, radii: tf.Tensor, first: tf.Tensor, second: tf.Tensor
) -> tf.Tensor:
    """Estimate each pair's IoU by testing sample points of mask `first` against mask `second`."""
    ray_count = radii.shape[1]
    step = max(1, ray_count // _SAMPLED_RAY_COUNT)
    sampled_radii = radii[:, ::step]
    directions = compute_ray_directions(ray_count)[::step].astype(np.float32)

    def compute_sample_offsets(axis: int) -> tf.Tensor:
        offsets = (sampled_radii * directions[:, axis])[..., None] * _SAMPLED_RADIUS_FRACTIONS
        samples = tf.gather(centers[:, axis, None, None] + offsets, first)
        return samples - tf.gather(centers[:, axis], second)[:, None, None]

    x, y = compute_sample_offsets(0), compute_sample_offsets(1)
    ray_positions = tf.atan2(y, x) * (ray_count / (2 * np.pi))
    nearest_rays = tf.cast(ray_positions + ray_count + 0.5, tf.int32) % ray_count
    boundary_radii = tf.gather(tf.gather(radii, second), nearest_rays, batch_dims=1)
    is_inside = x * x + y * y <= boundary_radii * boundary_radii
    inside_fractions = tf.reduce_mean(tf.cast(is_inside, tf.float32), axis=2)
    sector_areas = tf.square(sampled_radii)
    intersections = tf.reduce_sum(inside_fractions * tf.gather(sector_areas, first), axis=1)
    areas = tf.reduce_sum(sector_areas, axis=1)
    unions = tf.gather(areas, first) + tf.gather(areas, second) - intersections
    return intersections / (unions + 1e-9)


def compute_box_ious(boxes_a: tf.Tensor, boxes_b: tf.Tensor) -> tf.Tensor:
    """Compute the IoUs of two `(..., 4)` box tensors, broadcasting their leading axes."""
    ax0, ay0, ax1, ay1 = tf.unstack(boxes_a, 4, axis=-1)
    bx0, by0, bx1, by1 = tf.unstack(boxes_b, 4, axis=-1)
    intersections = tf.nn.relu(tf.minimum(ax1, bx1) - tf.maximum(ax0, bx0))
    intersections *= tf.nn.relu(tf.minimum(ay1, by1) - tf.maximum(ay0, by0))
    unions = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - intersections
    return intersections / (unions + 1e-9)
