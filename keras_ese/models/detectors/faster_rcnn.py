"""Faster R-CNN (Ren et al. 2015) on a feature pyramid, with ESE-Seg's shape head on proposals."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_ese.layers.nms import compute_box_ious
from keras_ese.models.detectors.anchor_grid import (
    AnchorGrid,
    compute_centers_and_sizes,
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
    count_scores,
    create_hidden_layer,
    create_output_layer,
    select_top_k,
)
from keras_ese.models.losses import (
    compute_cross_entropy,
    compute_shape_loss,
    compute_smooth_l1_loss,
    normalize_by_global_count,
)
from keras_ese.models.necks import NetworkOutputs, Pyramid, build_fpn
from keras_ese.models.targets import InstanceTargets

_ROI_SIZE = 7
_RPN_NMS_IOU_THRESHOLD = 0.7
_RPN_SAMPLES_PER_IMAGE = 256
_MAX_ROI_SAMPLES_PER_IMAGE = 512
# Inference skips RoI pooling for proposals with a lower objectness.
_MIN_OBJECTNESS = 0.02
# The RoI head's box outputs are multiplied by these to give box deltas.
_BOX_DELTA_STDDEVS = np.array([0.1, 0.1, 0.2, 0.2], np.float32)


class FasterRcnn(Detector):
    """A two-stage detector: a region proposal network (RPN) and a region of interest (RoI) head."""

    default_head_depth = 1
    default_shape_loss = "coefficients"
    uses_anchors = True

    @staticmethod
    def build_feature_maps(
        pyramid: Pyramid, merged_pyramid: Pyramid, strides: Sequence[int], width: int, depth: int
    ) -> NetworkOutputs:
        # The RoI head pools directly from the FPN, so `geometry` has no tower.
        return build_fpn(pyramid, strides, width, {"features": depth, "geometry": 0})

    @staticmethod
    def compute_default_anchors(strides: Sequence[int], box_sizes: np.ndarray) -> np.ndarray:
        return compute_pyramid_anchor_sizes(strides, scales_per_octave=1)

    def build_heads(self, width: int) -> None:
        count = self.anchors_per_cell
        self.objectness = create_output_layer("objectness", width, count, PRIOR_LOGIT / 2)
        self.proposal = create_output_layer("proposal", width, count * 4)
        # The RoI head: two hidden layers and two output layers.
        self.feature_width = hidden_width = 4 * width
        self.first = create_hidden_layer("first", _ROI_SIZE**2 * width, hidden_width)
        self.second = create_hidden_layer("second", hidden_width, hidden_width)
        self.classes = create_output_layer("classes", hidden_width, self.num_classes)
        self.shape = create_output_layer("shape", hidden_width, 6 + self.codec.num_coefficients)

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        grid = AnchorGrid(feature_maps, self.strides)
        logits, deltas = self._run_rpn(grid)
        # An object has several proposals, so every anchor with a positive logit may become one.
        proposal_count = tf.maximum(max_detections, count_scores(logits, 0.0))
        proposals, image_indices = self._select_proposals(
            grid, logits, deltas, proposal_count, _MIN_OBJECTNESS
        )
        features = self._compute_roi_features(feature_maps, proposals, image_indices)
        probabilities = tf.nn.softmax(self._predict_logits(features))[:, 1:]
        scores = tf.reduce_max(probabilities, axis=1)
        labels = tf.argmax(probabilities, axis=1, output_type=tf.int32)
        candidates, _ = self._regress_shapes(scores, labels, proposals, features)
        return candidates.gather(select_top_k(scores, min_score, max_detections))

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        grid = AnchorGrid(feature_maps, self.strides)
        anchors = grid.generate_anchors(self.anchor_sizes)
        logits, deltas = self._run_rpn(grid)
        rpn_loss = self._compute_rpn_loss(grid, anchors, logits, deltas, targets, crowd_mask)

        proposal_count = tf.clip_by_value(tf.shape(anchors)[0] // 24, 16, 2000)
        proposals, image_indices = self._select_proposals(grid, logits, deltas, proposal_count, 0.0)
        roi_output = self._compute_roi_loss(
            feature_maps,
            targets,
            crowd_mask,
            proposals=tf.concat([tf.stop_gradient(proposals), targets.boxes], axis=0),
            image_indices=tf.concat([image_indices, targets.image_indices], axis=0),
            sample_count=tf.minimum(proposal_count, _MAX_ROI_SAMPLES_PER_IMAGE) * grid.batch_size,
        )
        return roi_output._replace(loss=rpn_loss + roi_output.loss)

    def _compute_rpn_loss(
        self,
        grid: AnchorGrid,
        anchors: tf.Tensor,
        logits: tf.Tensor,
        deltas: tf.Tensor,
        targets: InstanceTargets,
        crowd_mask: tf.Tensor,
    ) -> tf.Tensor:
        instance_indices, positive_indices, is_negative = grid.match_anchors(
            anchors, targets, negative_iou=0.3, positive_iou=0.7
        )
        is_negative &= grid.compute_non_crowd_mask(crowd_mask, self.anchors_per_cell)
        negative_indices = tf.where(is_negative)
        positive_samples, negative_samples = _sample_balanced_indices(
            tf.size(instance_indices),
            tf.shape(negative_indices)[0],
            _RPN_SAMPLES_PER_IMAGE * grid.batch_size,
            max_positive_fraction=0.5,
        )
        positive_indices = tf.gather(positive_indices, positive_samples)
        negative_indices = tf.gather(negative_indices, negative_samples)
        target_boxes = tf.gather(targets.boxes, tf.gather(instance_indices, positive_samples))
        target_deltas = encode_box_deltas(target_boxes, tf.gather(anchors, positive_indices[:, 1]))
        delta_errors = tf.gather_nd(deltas, positive_indices) - target_deltas
        total = tf.reduce_sum(compute_smooth_l1_loss(delta_errors))
        total += tf.reduce_sum(compute_cross_entropy(tf.gather_nd(logits, positive_indices), 1.0))
        total += tf.reduce_sum(compute_cross_entropy(tf.gather_nd(logits, negative_indices), 0.0))
        sample_count = tf.size(positive_samples) + tf.size(negative_samples)
        return normalize_by_global_count(total, sample_count)

    def _compute_roi_loss(
        self,
        feature_maps: FeatureMaps,
        targets: InstanceTargets,
        crowd_mask: tf.Tensor,
        proposals: tf.Tensor,
        image_indices: tf.Tensor,
        sample_count: tf.Tensor,
    ) -> DetectorLossOutput:
        ious = compute_box_ious(proposals[:, None], targets.boxes)
        ious = tf.where(image_indices[:, None] == targets.image_indices, ious, 0.0)
        # Column 0 is the background, which matches unless an instance has an IoU above 0.5.
        matches = tf.argmax(tf.pad(ious, [[0, 0], [1, 0]], constant_values=0.5), 1, tf.int32)
        centers, _ = compute_centers_and_sizes(proposals)
        cells = tf.cast(centers / self.strides[0], tf.int32)
        x, y = tf.unstack(tf.clip_by_value(cells, 0, tf.shape(crowd_mask)[1] - 1), axis=1)
        is_crowd = tf.gather_nd(crowd_mask[..., 0], tf.stack([image_indices, y, x], axis=1)) > 0.5
        positives = tf.where(matches > 0)[:, 0]
        negatives = tf.where((matches == 0) & ~is_crowd)[:, 0]
        positive_samples, negative_samples = _sample_balanced_indices(
            tf.size(positives), tf.size(negatives), sample_count, max_positive_fraction=0.25
        )
        sampled_indices = tf.concat(
            [tf.gather(positives, positive_samples), tf.gather(negatives, negative_samples)], axis=0
        )
        proposals = tf.gather(proposals, sampled_indices)
        image_indices = tf.gather(image_indices, sampled_indices)
        matches = tf.gather(matches, sampled_indices)

        features = self._compute_roi_features(feature_maps, proposals, image_indices)
        labels = tf.gather(tf.pad(targets.labels + 1, [[1, 0]]), matches)
        logits = self._predict_logits(features)
        total = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        # Only the positives, which come first, have box and shape targets.
        positive_count = tf.size(positive_samples)
        proposals, features = proposals[:positive_count], features[:positive_count]
        instance_indices = matches[:positive_count] - 1
        matched = targets.gather(instance_indices)
        ones = tf.ones(tf.size(instance_indices))
        candidates, box_outputs = self._regress_shapes(ones, matched.labels, proposals, features)
        box_targets = encode_box_deltas(matched.boxes, proposals) / _BOX_DELTA_STDDEVS
        total += tf.reduce_sum(compute_smooth_l1_loss(box_outputs - box_targets))
        total += tf.reduce_sum(compute_shape_loss(self.shape_loss, self.codec, candidates, matched))
        loss = normalize_by_global_count(total, tf.size(sampled_indices))
        return DetectorLossOutput(loss, candidates, instance_indices, ones)

    def _run_rpn(self, grid: AnchorGrid) -> tuple[tf.Tensor, tf.Tensor]:
        """Return `(batch, anchors)` objectness logits and `(batch, anchors, 4)` box deltas."""
        features = grid.flatten_features("features")
        logits = tf.reshape(self.objectness(features), (grid.batch_size, -1))
        return logits, tf.reshape(self.proposal(features), (grid.batch_size, -1, 4))

    def _select_proposals(
        self,
        grid: AnchorGrid,
        logits: tf.Tensor,
        deltas: tf.Tensor,
        max_count: tf.Tensor,
        min_objectness: float,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return up to `max_count` boxes per image after NMS, and their image indices."""
        pre_nms_count = tf.minimum(4 * max_count, tf.shape(logits)[1])
        top_logits, top_indices = tf.math.top_k(logits, pre_nms_count)
        anchors = tf.gather(grid.generate_anchors(self.anchor_sizes), top_indices)
        boxes = decode_box_deltas(tf.gather(deltas, top_indices, batch_dims=1), anchors)
        boxes, _, _, valid_counts = tf.raw_ops.CombinedNonMaxSuppression(
            boxes=tf.stop_gradient(boxes[:, :, None]),
            scores=tf.stop_gradient(tf.sigmoid(top_logits)[..., None]),
            max_output_size_per_class=max_count,
            max_total_size=max_count,
            iou_threshold=_RPN_NMS_IOU_THRESHOLD,
            score_threshold=min_objectness,
            clip_boxes=False,
        )
        indices = tf.cast(tf.where(tf.range(max_count) < valid_counts[:, None]), tf.int32)
        return tf.reshape(tf.gather_nd(boxes, indices), (-1, 4)), indices[:, 0]

    def _compute_roi_features(
        self, feature_maps: FeatureMaps, boxes: tf.Tensor, image_indices: tf.Tensor
    ) -> tf.Tensor:
        """Pool each box from the level where it spans 14 to 28 cells; apply the hidden layers."""
        centers, sizes = compute_centers_and_sizes(boxes)
        spans = tf.sqrt(tf.reduce_prod(sizes, axis=1, keepdims=True)) / self.strides
        box_levels = tf.reduce_sum(tf.cast(spans[:, 1:] >= 2 * _ROI_SIZE, tf.int32), axis=1)
        # `crop_and_resize` takes the centers of the outermost bins, as `(y0, x0, y1, x1)`.
        half_sizes = sizes / 2 * (1 - 1 / _ROI_SIZE)
        corners = tf.concat([centers - half_sizes, centers + half_sizes], axis=1)
        corners = tf.gather(corners, [1, 0, 3, 2], axis=1)
        indices_by_level, crops = [], []
        for level, stride in enumerate(self.strides):
            feature_map = tf.cast(feature_maps[f"geometry_{stride}"], tf.float32)
            last_cell = tf.maximum(tf.cast(tf.shape(feature_map)[1:3] - 1, tf.float32), 1)
            indices = tf.cast(tf.where(box_levels == level)[:, 0], tf.int32)
            crop_boxes = (tf.gather(corners, indices) / stride - 0.5) / tf.tile(last_cell, [2])
            crop = tf.image.crop_and_resize(
                feature_map, crop_boxes, tf.gather(image_indices, indices), (_ROI_SIZE, _ROI_SIZE)
            )
            indices_by_level.append(indices)
            crops.append(crop)
        pooled = tf.reshape(tf.concat(crops, axis=0), (-1, self.first.kernel.shape[0]))
        original_order = tf.math.invert_permutation(tf.concat(indices_by_level, axis=0))
        return tf.gather(self.second(self.first(pooled)), original_order)

    def _predict_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Return class logits, preceded by a constant background logit of 0."""
        return tf.pad(self.classes(features), [[0, 0], [1, 0]])

    def _regress_shapes(
        self, scores: tf.Tensor, labels: tf.Tensor, proposals: tf.Tensor, features: tf.Tensor
    ) -> tuple[Candidates, tf.Tensor]:
        """Return the candidates of the proposals, and their raw box outputs."""
        outputs = self.shape(features)
        box_outputs, shape_outputs = outputs[:, :4], outputs[:, 4:]
        boxes = decode_box_deltas(box_outputs * _BOX_DELTA_STDDEVS, proposals)
        return self._create_candidates(scores, labels, boxes, shape_outputs, features), box_outputs


def _sample_balanced_indices(
    positive_count: tf.Tensor,
    negative_count: tf.Tensor,
    sample_count: tf.Tensor,
    max_positive_fraction: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sample random indices of positives and of negatives, at most `sample_count` in total."""
    max_positive_count = sample_count // round(1 / max_positive_fraction)
    positives = tf.random.shuffle(tf.range(positive_count))[:max_positive_count]
    negatives = tf.random.shuffle(tf.range(negative_count))[: sample_count - tf.size(positives)]
    return positives, negatives
