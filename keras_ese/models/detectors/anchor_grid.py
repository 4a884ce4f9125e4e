"""The cells and anchors of a feature pyramid, anchor matching and box delta encoding."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_ese.layers.nms import compute_box_ious
from keras_ese.models.detectors.base import FeatureMaps
from keras_ese.models.targets import InstanceTargets

# The limit on the log ratio of a decoded box's size to its reference's size.
_MAX_LOG_SCALE = 4.0


class AnchorGrid:
    """The cells of all pyramid levels as one sequence, finest level first.

    Args:
        feature_maps: The network's outputs.
        strides: The strides of the levels, in ascending order.

    Attributes:
        batch_size: A scalar tensor.
        locations: `(cells, 3)`: each cell's center x, center y and stride, in network pixels.
    """

    def __init__(self, feature_maps: FeatureMaps, strides: Sequence[int]) -> None:
        self._feature_maps = feature_maps
        self._strides = strides
        shapes = [tf.shape(feature_maps[f"features_{stride}"]) for stride in strides]
        self.batch_size = shapes[0][0]
        self._locations_by_level = [
            compute_cell_locations(tf.range(shape[1] * shape[2]), shape, stride)
            for shape, stride in zip(shapes, strides, strict=True)
        ]
        self.locations = tf.concat(self._locations_by_level, axis=0)

    def flatten_features(self, kind: str) -> tf.Tensor:
        """Concatenate the maps named `<kind>_<stride>` into float32 `(batch, cells, channels)`."""
        levels = [self._feature_maps[f"{kind}_{stride}"] for stride in self._strides]
        flat = [tf.reshape(level, (self.batch_size, -1, level.shape[-1])) for level in levels]
        return tf.cast(tf.concat(flat, axis=1), tf.float32)

    def generate_anchors(self, anchor_sizes: np.ndarray) -> tf.Tensor:
        """Generate the anchor boxes of all cells.

        Args:
            anchor_sizes: `(levels, anchors_per_cell, 2)` widths and heights.

        Returns:
            Boxes of shape `(cells * anchors_per_cell, 4)`.
        """
        boxes = [
            tf.tile(locations[:, None, :2], [1, 1, 2]) + np.hstack([-sizes, sizes]) / 2
            for locations, sizes in zip(self._locations_by_level, anchor_sizes, strict=True)
        ]
        return tf.reshape(tf.concat(boxes, axis=0), (-1, 4))

    def compute_non_crowd_mask(self, crowd_mask: tf.Tensor, anchors_per_cell: int = 1) -> tf.Tensor:
        """Compute which anchors are centered outside crowd regions.

        Args:
            crowd_mask: `(batch, rows, columns, 1)`, at the finest stride.
            anchors_per_cell: The number of anchors in each cell.

        Returns:
            Booleans of shape `(batch, cells * anchors_per_cell)`.
        """
        x, y = tf.unstack(tf.cast(self.locations[:, :2] / self._strides[0], tf.int32), axis=1)
        row_count, column_count = tf.shape(crowd_mask)[1], tf.shape(crowd_mask)[2]
        indices = tf.minimum(y, row_count - 1) * column_count + tf.minimum(x, column_count - 1)
        crowd_values = tf.gather(tf.reshape(crowd_mask, (self.batch_size, -1)), indices, axis=1)
        return tf.repeat(crowd_values < 0.5, anchors_per_cell, axis=1)

    def reduce_max_per_image(self, values: tf.Tensor, targets: InstanceTargets) -> tf.Tensor:
        """Reduce `(instances, anchors)` values to `(batch, anchors)` maxima over each image."""
        return tf.math.unsorted_segment_max(values, targets.image_indices, self.batch_size)

    def assign_anchors(
        self, is_candidate: tf.Tensor, priorities: tf.Tensor, targets: InstanceTargets
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Assign each anchor to the candidate instance that has the highest priority.

        Args:
            is_candidate: `(instances, anchors)` booleans.
            priorities: Broadcastable to `(instances, anchors)`.
            targets: The batch's instances.

        Returns:
            `(instance_indices, positive_indices)` of the `n` assignments: shape `(n,)`, and
            `(image, anchor)` pairs of shape `(n, 2)`.
        """
        priorities = tf.where(is_candidate, priorities, -np.inf)
        maxima = tf.gather(self.reduce_max_per_image(priorities, targets), targets.image_indices)
        pairs = tf.cast(tf.where(is_candidate & (priorities >= maxima)), tf.int32)
        instance_indices, anchor_indices = tf.unstack(pairs, axis=1)
        image_indices = tf.gather(targets.image_indices, instance_indices)
        return instance_indices, tf.stack([image_indices, anchor_indices], axis=1)

    def match_anchors(
        self, anchors: tf.Tensor, targets: InstanceTargets, negative_iou: float, positive_iou: float
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Match anchors to instances by box IoU.

        Args:
            anchors: `(anchors, 4)` boxes.
            targets: The batch's instances.
            negative_iou: An anchor is negative if all of its IoUs are below this.
            positive_iou: An anchor is positive if its IoU reaches this, or is an instance's best.

        Returns:
            The two results of `assign_anchors`, and `(batch, anchors)` booleans that mark the
            negatives.
        """
        ious = compute_box_ious(targets.boxes[:, None], anchors)
        min_ious = tf.clip_by_value(tf.reduce_max(ious, axis=1, keepdims=True), 1e-6, positive_iou)
        instance_indices, positive_indices = self.assign_anchors(ious >= min_ious, ious, targets)
        is_negative = self.reduce_max_per_image(ious, targets) < negative_iou
        ones = tf.ones_like(instance_indices)
        is_positive = tf.scatter_nd(positive_indices, ones, tf.shape(is_negative)) > 0
        return instance_indices, positive_indices, is_negative & ~is_positive


def compute_cell_locations(cell_indices: tf.Tensor, map_shape: tf.Tensor, stride: int) -> tf.Tensor:
    """Compute the center x, center y and stride of cells in one level.

    Args:
        cell_indices: `(n,)` indices into the flattened level.
        map_shape: The level's `(batch, rows, columns)`.
        stride: The level's stride.

    Returns:
        A tensor of shape `(n, 3)`, in network pixels.
    """
    rows = cell_indices // map_shape[2]
    x = tf.cast(cell_indices - rows * map_shape[2], tf.float32)
    y = tf.cast(rows % map_shape[1], tf.float32)
    return stride * tf.stack([x + 0.5, y + 0.5, tf.ones_like(x)], axis=1)


def compute_pyramid_anchor_sizes(strides: Sequence[int], scales_per_octave: int) -> np.ndarray:
    """Compute FPN-style anchor sizes: a base size of 4 cells, at aspect ratios 2, 1 and 1/2.

    Returns:
        Widths and heights of shape `(len(strides) * scales_per_octave * 3, 2)`.
    """
    scales = 2 ** (np.arange(scales_per_octave) / scales_per_octave)
    aspect_factors = np.sqrt([[2, 0.5], [1.0, 1.0], [0.5, 2]])
    return (4 * np.outer(strides, scales)[..., None, None] * aspect_factors).reshape(-1, 2)


def apply_head_at_anchors(
    features: tf.Tensor, head: keras.layers.Dense, indices: tf.Tensor, anchors_per_cell: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply a head to selected anchors only.

    Args:
        features: `(batch, cells, channels)`.
        head: A layer with `anchors_per_cell` consecutive groups of outputs.
        indices: `(n, 2)` pairs of `(image, anchor)`.
        anchors_per_cell: The number of anchors in each cell.

    Returns:
        The `(n, head.units // anchors_per_cell)` outputs and the `(n, channels)` inputs.
    """
    inputs = tf.gather_nd(features, indices // [1, anchors_per_cell])
    outputs = tf.reshape(head(inputs), (-1, anchors_per_cell, head.units // anchors_per_cell))
    return tf.gather(outputs, indices[:, 1] % anchors_per_cell, batch_dims=1), inputs


def add_batch_index(indices: tf.Tensor) -> tf.Tensor:
    """Convert `(n,)` indices to `(n, 2)` pairs of `(0, index)`, for a batch of one image."""
    return tf.stack([tf.zeros_like(indices), indices], axis=1)


def encode_box_deltas(boxes: tf.Tensor, reference_boxes: tf.Tensor) -> tf.Tensor:
    """Encode `(..., 4)` boxes as center offsets, in reference sizes, and log size ratios."""
    centers, sizes = compute_centers_and_sizes(boxes)
    reference_centers, reference_sizes = compute_centers_and_sizes(reference_boxes)
    offsets = (centers - reference_centers) / reference_sizes
    return tf.concat([offsets, tf.math.log(sizes / reference_sizes)], axis=-1)


def decode_box_deltas(deltas: tf.Tensor, reference_boxes: tf.Tensor) -> tf.Tensor:
    """Decode `(..., 4)` deltas to boxes: the inverse of `encode_box_deltas`."""
    reference_centers, reference_sizes = compute_centers_and_sizes(reference_boxes)
    scales = tf.exp(tf.clip_by_value(deltas[..., 2:4], -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
    centers = reference_centers + deltas[..., :2] * reference_sizes
    half_sizes = reference_sizes * scales / 2
    return tf.concat([centers - half_sizes, centers + half_sizes], axis=-1)


def compute_centers_and_sizes(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute the `(..., 2)` centers and sizes of `(..., 4)` boxes. Sizes are at least 0.1."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return (top_left + bottom_right) / 2, tf.maximum(bottom_right - top_left, 0.1)
