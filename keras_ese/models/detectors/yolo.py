"""YOLOv3's anchor-based head (Redmon and Farhadi 2018), with ESE-Seg's shape outputs."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy.cluster.vq import kmeans

from keras_ese.layers.nms import compute_box_ious
from keras_ese.models.detectors.anchor_grid import (
    AnchorGrid,
    add_batch_index,
    apply_head_at_anchors,
    compute_centers_and_sizes,
    decode_box_deltas,
    encode_box_deltas,
)
from keras_ese.models.detectors.base import (
    PRIOR_LOGIT,
    Candidates,
    Detector,
    DetectorLossOutput,
    FeatureMaps,
    create_output_layer,
    select_top_k,
)
from keras_ese.models.losses import (
    compute_cross_entropy,
    compute_shape_loss,
    normalize_by_global_count,
)
from keras_ese.models.necks import NetworkOutputs, Pyramid, build_yolo_neck
from keras_ese.models.targets import InstanceTargets

# A predicted box with at least this IoU with any instance is not trained as background.
_IGNORE_IOU_THRESHOLD = 0.7
_DEFAULT_ANCHORS_PER_CELL = 3


class Yolo(Detector):
    """A detector that assigns each instance to the best-fitting anchor at its box center."""

    default_head_depth = 2
    default_shape_loss = "coefficients"
    max_stride = 32
    uses_anchors = True

    @staticmethod
    def build_feature_maps(
        pyramid: Pyramid, merged_pyramid: Pyramid, strides: Sequence[int], width: int, depth: int
    ) -> NetworkOutputs:
        return build_yolo_neck(pyramid, strides, width, depth)

    @staticmethod
    def compute_default_anchors(strides: Sequence[int], box_sizes: np.ndarray) -> np.ndarray:
        """Cluster the log box sizes with k-means, and sort the centroids by area."""
        count = _DEFAULT_ANCHORS_PER_CELL * len(strides)
        # `np.resize` repeats rows, in case there are fewer boxes or centroids than anchors.
        log_sizes = np.log(np.resize(box_sizes, (max(len(box_sizes), count), 2)).clip(1))
        centroids, _ = kmeans(log_sizes, count, iter=3, seed=0)
        sizes = np.exp(np.resize(centroids, (count, 2)))
        return sizes[np.argsort(sizes.prod(axis=1))]

    def build_heads(self, width: int) -> None:
        count = self.anchors_per_cell
        self.objectness = create_output_layer("objectness", width, count, PRIOR_LOGIT)
        self.classes = create_output_layer("classes", width, count * self.num_classes)
        self.box = create_output_layer("box", width, count * 4)
        self.shape = create_output_layer("shape", width, count * (2 + self.codec.num_coefficients))

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        grid = AnchorGrid(feature_maps, self.strides)
        features = grid.flatten_features("features")
        objectness = tf.sigmoid(tf.reshape(self.objectness(features), [-1]))
        anchor_indices = select_top_k(objectness, min_score, 10 * max_detections)
        indices = add_batch_index(anchor_indices)
        logits, _ = apply_head_at_anchors(features, self.classes, indices, self.anchors_per_cell)
        scores = tf.gather(objectness, anchor_indices) * tf.sigmoid(tf.reduce_max(logits, axis=1))
        labels = tf.argmax(logits, axis=1, output_type=tf.int32)
        _, boxes = self._predict_boxes(grid, features)
        boxes = tf.gather(boxes[0], anchor_indices)
        shape_outputs, anchor_features = apply_head_at_anchors(
            features, self.shape, indices, self.anchors_per_cell
        )
        return self._create_candidates(scores, labels, boxes, shape_outputs, anchor_features)

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        grid = AnchorGrid(feature_maps, self.strides)
        features = grid.flatten_features("features")
        anchors = grid.generate_anchors(self.anchor_sizes)

        # Assignment. `cell_offsets` is each box center's position in each cell, in cell units.
        locations = tf.repeat(grid.locations, self.anchors_per_cell, axis=0)
        centers, sizes = compute_centers_and_sizes(targets.boxes)
        cell_offsets = (centers[:, None] - locations[:, :2]) / locations[:, 2:] + 0.5
        is_in_cell = tf.reduce_all((cell_offsets >= 0) & (cell_offsets < 1), axis=2)
        _, anchor_sizes = compute_centers_and_sizes(anchors)
        size_ious = tf.where(is_in_cell, _compute_size_ious(sizes, anchor_sizes), 0.0)
        is_best = is_in_cell & (size_ious >= tf.reduce_max(size_ious, axis=1, keepdims=True))
        instance_indices, positive_indices = grid.assign_anchors(is_best, size_ious, targets)
        matched = targets.gather(instance_indices)
        ones = tf.ones(tf.size(instance_indices))

        # Objectness and classification.
        box_outputs, boxes = self._predict_boxes(grid, features)
        ious = compute_box_ious(targets.boxes[:, None], tf.gather(boxes, targets.image_indices))
        is_background = grid.reduce_max_per_image(ious, targets) < _IGNORE_IOU_THRESHOLD
        is_background &= grid.compute_non_crowd_mask(crowd_mask, self.anchors_per_cell)
        logits = tf.reshape(self.objectness(features), (grid.batch_size, -1))
        objectness = tf.tensor_scatter_nd_update(tf.zeros_like(logits), positive_indices, ones)
        loss_weights = tf.where(is_background, 1.0, objectness)
        total = tf.reduce_sum(loss_weights * compute_cross_entropy(logits, objectness))
        logits, _ = apply_head_at_anchors(
            features, self.classes, positive_indices, self.anchors_per_cell
        )
        class_targets = tf.one_hot(matched.labels, self.num_classes)
        total += tf.reduce_sum(compute_cross_entropy(logits, class_targets))

        # Boxes. As in YOLOv3, small boxes get up to twice the weight.
        box_outputs = tf.gather_nd(box_outputs, positive_indices)
        anchor_indices = positive_indices[:, 1]
        log_scales = encode_box_deltas(matched.boxes, tf.gather(anchors, anchor_indices))[:, 2:]
        offsets = tf.gather_nd(cell_offsets, tf.stack([instance_indices, anchor_indices], axis=1))
        box_losses = compute_cross_entropy(box_outputs[:, :2], offsets)
        box_losses += tf.abs(box_outputs[:, 2:] - log_scales)
        image_area = tf.cast(tf.size(crowd_mask[0]) * self.strides[0] ** 2, tf.float32)
        box_weights = 2 - tf.reduce_prod(tf.gather(sizes, instance_indices), axis=1) / image_area
        total += tf.reduce_sum(box_weights[:, None] * box_losses)

        # Shapes.
        shape_outputs, anchor_features = apply_head_at_anchors(
            features, self.shape, positive_indices, self.anchors_per_cell
        )
        boxes = tf.gather_nd(boxes, positive_indices)
        candidates = self._create_candidates(
            ones, matched.labels, boxes, shape_outputs, anchor_features
        )
        total += tf.reduce_sum(compute_shape_loss(self.shape_loss, self.codec, candidates, matched))
        loss = normalize_by_global_count(total, grid.batch_size)
        return DetectorLossOutput(loss, candidates, instance_indices, ones)

    def _predict_boxes(self, grid: AnchorGrid, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the box head's outputs and the decoded boxes, each `(batch, anchors, 4)`."""
        outputs = tf.reshape(self.box(features), (grid.batch_size, -1, 4))
        anchors = grid.generate_anchors(self.anchor_sizes)
        _, anchor_sizes = compute_centers_and_sizes(anchors)
        strides = tf.repeat(grid.locations[:, 2:], self.anchors_per_cell, axis=0)
        # The sigmoid keeps each box center inside its cell.
        offsets = (tf.sigmoid(outputs[..., :2]) - 0.5) * strides / anchor_sizes
        return outputs, decode_box_deltas(tf.concat([offsets, outputs[..., 2:]], axis=-1), anchors)


def _compute_size_ious(sizes_a: tf.Tensor, sizes_b: tf.Tensor) -> tf.Tensor:
    """Compute the pairwise IoUs of boxes with these sizes and a common corner."""
    boxes_a = tf.concat([tf.zeros_like(sizes_a), sizes_a], axis=1)
    boxes_b = tf.concat([tf.zeros_like(sizes_b), sizes_b], axis=1)
    return compute_box_ious(boxes_a[:, None], boxes_b)
