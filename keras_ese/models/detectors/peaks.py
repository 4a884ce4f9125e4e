"""The default detector: dense class scores, with shapes regressed only at their local maxima."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ese.layers.contour import compute_box_scales
from keras_ese.layers.conv import ConvUnit
from keras_ese.models.detectors.anchor_grid import compute_cell_locations
from keras_ese.models.detectors.base import (
    PRIOR_LOGIT,
    Candidates,
    Detector,
    DetectorLossOutput,
    FeatureMaps,
    create_hidden_layer,
    create_output_layer,
)
from keras_ese.models.detectors.target_assignment import assign_cells
from keras_ese.models.losses import (
    POINT_LOSS_WEIGHT,
    compute_quality_focal_loss,
    compute_shape_loss,
    normalize_by_global_count,
)
from keras_ese.models.necks import NetworkOutputs, Pyramid
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.codec import Codec

_HIDDEN_WIDTH = 96
# Cells with a lower centrality get a classification loss, but no shape loss.
_MIN_SHAPE_CENTRALITY = 0.45


class _SelectedCells(NamedTuple):
    """Cells to regress shapes at. `locations` has each cell's center x, center y and stride."""

    scores: tf.Tensor
    labels: tf.Tensor
    features: tf.Tensor
    locations: tf.Tensor


class Peaks(Detector):
    """An anchor-free detector whose scores predict each cell's centrality in an instance."""

    default_head_depth = 1
    default_shape_loss = "points"
    max_stride = 32
    is_portable = True
    requires_detection_limit = False

    @staticmethod
    def build_feature_maps(
        pyramid: Pyramid, merged_pyramid: Pyramid, strides: Sequence[int], width: int, depth: int
    ) -> NetworkOutputs:
        outputs = {}
        for stride in strides:
            x = merged_pyramid[stride]
            for index in range(max(depth, 1)):
                x = ConvUnit(width, 3, name=f"head{index}_{stride}")(x)
            outputs[f"features_{stride}"] = x
        return outputs

    def build_heads(self, width: int) -> None:
        self.feature_width = _HIDDEN_WIDTH
        prior_logit = float(PRIOR_LOGIT - np.log(self.num_classes) / 2)
        self.classes = create_output_layer("classes", width, self.num_classes, prior_logit)
        self.hidden = create_hidden_layer("hidden", width, _HIDDEN_WIDTH)
        self.shape = create_output_layer("shape", _HIDDEN_WIDTH, 6 + self.codec.num_coefficients)

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        cells_by_level = []
        for stride in self.strides:
            features, logits, map_shape = self._classify_cells(feature_maps, stride)
            max_logits = logits if self.num_classes == 1 else tf.reduce_max(logits, axis=1)
            score_map = tf.sigmoid(tf.reshape(max_logits, (1, map_shape[1], map_shape[2], 1)))
            thresholds = tf.maximum(tf.nn.max_pool2d(score_map, 3, 1, "SAME"), min_score)
            is_peak = tf.reshape(score_map >= thresholds, [-1])
            indices = tf.cast(tf.where(is_peak)[:, 0], tf.int32)
            cells = _SelectedCells(
                labels=tf.argmax(tf.gather(logits, indices), axis=1, output_type=tf.int32),
                scores=tf.gather(tf.reshape(score_map, [-1]), indices),
                features=tf.gather(features, indices),
                locations=compute_cell_locations(indices, map_shape, stride),
            )
            cells_by_level.append(cells)
        return self._regress_shapes(_concatenate_cells(cells_by_level))

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        total = 0.0
        cells_by_level, instance_indices_by_level, centralities_by_level = [], [], []
        for stride in self.strides:
            features, logits, map_shape = self._classify_cells(feature_maps, stride)
            cell_indices, instance_indices, centralities = assign_cells(
                targets,
                stride,
                map_shape,
                is_finest=stride == self.strides[0],
                is_coarsest=stride == self.strides[-1],
            )
            labels = tf.gather(targets.labels, instance_indices)
            logit_indices = tf.stack([cell_indices, labels], axis=1)
            target_scores = tf.tensor_scatter_nd_max(
                tf.zeros_like(logits), logit_indices, centralities
            )
            pool_size = stride // self.strides[0]
            level_crowd_mask = tf.nn.max_pool2d(crowd_mask, pool_size, pool_size, "SAME")
            weights = tf.where(target_scores > 0, 1.0, 1 - tf.reshape(level_crowd_mask, (-1, 1)))
            total += tf.reduce_sum(weights * compute_quality_focal_loss(logits, target_scores))

            central_indices = tf.where(centralities > _MIN_SHAPE_CENTRALITY)[:, 0]
            cell_indices = tf.gather(cell_indices, central_indices)
            logit_indices = tf.gather(logit_indices, central_indices)
            cells = _SelectedCells(
                scores=tf.stop_gradient(tf.sigmoid(tf.gather_nd(logits, logit_indices))),
                labels=logit_indices[:, 1],
                features=tf.gather(features, cell_indices),
                locations=compute_cell_locations(cell_indices, map_shape, stride),
            )
            cells_by_level.append(cells)
            instance_indices_by_level.append(tf.gather(instance_indices, central_indices))
            centralities_by_level.append(tf.gather(centralities, central_indices))
        instance_indices = tf.concat(instance_indices_by_level, axis=0)
        centralities = tf.concat(centralities_by_level, axis=0)
        candidates = self._regress_shapes(_concatenate_cells(cells_by_level))
        matched = targets.gather(instance_indices)

        # Each instance's weights sum to 1, and favor the cells that are likely to be its peak.
        instance_count = tf.size(targets.labels)
        weights = tf.square(centralities) * (candidates.scores + 0.1)
        weight_sums = tf.math.unsorted_segment_sum(weights, instance_indices, instance_count)
        weights /= tf.gather(weight_sums, instance_indices)
        box_sizes = tf.tile(matched.boxes[:, 2:] - matched.boxes[:, :2] + 2, [1, 2])
        box_errors = tf.abs(candidates.boxes - matched.boxes) / box_sizes
        losses = POINT_LOSS_WEIGHT / 2 * tf.reduce_mean(box_errors, axis=1)
        losses += compute_shape_loss(self.shape_loss, self.codec, candidates, matched)
        total += tf.reduce_sum(weights * losses)
        loss = normalize_by_global_count(total, instance_count, tf.shape(crowd_mask)[0])
        return DetectorLossOutput(loss, candidates, instance_indices, weights)

    def _classify_cells(
        self, feature_maps: FeatureMaps, stride: int
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return a level's flattened features and logits, and its `(batch, rows, columns)`."""
        feature_map = feature_maps[f"features_{stride}"]
        features = tf.cast(tf.reshape(feature_map, (-1, feature_map.shape[-1])), tf.float32)
        return features, self.classes(features), tf.shape(feature_map)[:3]

    def _regress_shapes(self, cells: _SelectedCells) -> Candidates:
        features = self.hidden(cells.features)
        box_offsets, log_sizes, center_offsets, coefficient_outputs = tf.split(
            self.shape(features), [2, 2, 2, -1], axis=1
        )
        strides = cells.locations[:, 2:]
        sizes = 5 * strides * tf.exp(tf.clip_by_value(0.5 * log_sizes, -4, 4))
        centers = cells.locations[:, :2] + strides * box_offsets
        boxes = tf.concat([centers - sizes / 2, centers + sizes / 2], axis=1)
        if self.codec.signature != "outline":
            centers += strides * center_offsets
        gains = compute_coefficient_gains(self.codec)
        coefficients = coefficient_outputs * gains + self.circle_coefficients
        scales = compute_box_scales(self.codec, boxes)
        return Candidates(
            cells.scores, cells.labels, boxes, centers, scales, coefficients, features
        )


def compute_coefficient_gains(codec: Codec) -> np.ndarray:
    """Return the factor from each output of the shape head to its coefficient.

    Dividing by each basis vector's RMS makes all outputs move the outline about equally.
    """
    return 0.03 / np.sqrt(np.square(codec.basis).mean(axis=(1, 2))).clip(1e-3)


def _concatenate_cells(cells_by_level: list[_SelectedCells]) -> _SelectedCells:
    columns = zip(*cells_by_level, strict=True)
    return _SelectedCells(*(tf.concat(list(column), axis=0) for column in columns))
