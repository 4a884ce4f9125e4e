"""RetinaNet's head (Lin et al. 2017), with ESE-Seg's shape outputs."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_ese.models.detectors.anchor_grid import (
    AnchorGrid,
    add_batch_index,
    apply_head_at_anchors,
    compute_pyramid_anchor_sizes,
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
    compute_focal_loss,
    compute_shape_loss,
    compute_smooth_l1_loss,
    normalize_by_global_count,
)
from keras_ese.models.targets import InstanceTargets


class RetinaNet(Detector):
    """A detector that classifies all anchors with the focal loss and regresses the positives."""

    default_head_depth = 4
    default_shape_loss = "coefficients"
    uses_anchors = True

    @staticmethod
    def compute_default_anchors(strides: Sequence[int], box_sizes: np.ndarray) -> np.ndarray:
        return compute_pyramid_anchor_sizes(strides, scales_per_octave=3)

    def build_heads(self, width: int) -> None:
        count = self.anchors_per_cell
        self.classes = create_output_layer("classes", width, count * self.num_classes, PRIOR_LOGIT)
        # Each anchor has 4 box deltas, a center offset and the coefficients.
        self.shape = create_output_layer("shape", width, count * (6 + self.codec.num_coefficients))

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        grid = AnchorGrid(feature_maps, self.strides)
        logits = self._predict_logits(grid)[0]
        scores = tf.sigmoid(tf.reduce_max(logits, axis=1))
        indices = select_top_k(scores, min_score, 10 * max_detections)
        labels = tf.argmax(tf.gather(logits, indices), axis=1, output_type=tf.int32)
        candidates, _ = self._regress_shapes(
            grid, add_batch_index(indices), tf.gather(scores, indices), labels
        )
        return candidates

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        grid = AnchorGrid(feature_maps, self.strides)
        logits = self._predict_logits(grid)
        anchors = grid.generate_anchors(self.anchor_sizes)
        instance_indices, positive_indices, is_negative = grid.match_anchors(
            anchors, targets, negative_iou=0.4, positive_iou=0.5
        )
        matched = targets.gather(instance_indices)
        ones = tf.ones(tf.size(instance_indices))

        is_negative &= grid.compute_non_crowd_mask(crowd_mask, self.anchors_per_cell)
        background_losses = compute_focal_loss(logits, 0.0)
        total = tf.reduce_sum(tf.where(is_negative[..., None], background_losses, 0.0))
        class_targets = tf.one_hot(matched.labels, self.num_classes)
        positive_logits = tf.gather_nd(logits, positive_indices)
        total += tf.reduce_sum(compute_focal_loss(positive_logits, class_targets))

        candidates, deltas = self._regress_shapes(grid, positive_indices, ones, matched.labels)
        target_deltas = encode_box_deltas(matched.boxes, tf.gather(anchors, positive_indices[:, 1]))
        total += tf.reduce_sum(compute_smooth_l1_loss(deltas - target_deltas))
        total += tf.reduce_sum(compute_shape_loss(self.shape_loss, self.codec, candidates, matched))
        loss = normalize_by_global_count(total, tf.size(instance_indices))
        return DetectorLossOutput(loss, candidates, instance_indices, ones)

    def _predict_logits(self, grid: AnchorGrid) -> tf.Tensor:
        """Return class logits of shape `(batch, anchors, classes)`."""
        logits = self.classes(grid.flatten_features("features"))
        return tf.reshape(logits, (grid.batch_size, -1, self.num_classes))

    def _regress_shapes(
        self, grid: AnchorGrid, indices: tf.Tensor, scores: tf.Tensor, labels: tf.Tensor
    ) -> tuple[Candidates, tf.Tensor]:
        """Return the candidates at the `(image, anchor)` indices, and their box deltas."""
        outputs, features = apply_head_at_anchors(
            grid.flatten_features("geometry"), self.shape, indices, self.anchors_per_cell
        )
        anchors = tf.gather(grid.generate_anchors(self.anchor_sizes), indices[:, 1])
        deltas, shape_outputs = outputs[:, :4], outputs[:, 4:]
        boxes = decode_box_deltas(deltas, anchors)
        return self._create_candidates(scores, labels, boxes, shape_outputs, features), deltas
