"""PolarMask's head (Xie et al. 2020), which predicts ray lengths or eigencontour coefficients."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_ese.errors import ConfigError
from keras_ese.layers.contour import (
    compute_box_scales,
    compute_outline_boxes,
    compute_radii,
    decode_outlines,
    project_outlines,
)
from keras_ese.layers.nms import apply_box_nms, apply_mask_nms
from keras_ese.models.detectors.anchor_grid import AnchorGrid, add_batch_index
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
    compute_focal_loss,
    compute_polar_iou_loss,
    normalize_by_global_count,
)
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.signatures import compute_farthest_radii, compute_ray_directions

_MIN_CANDIDATE_SCORE = 0.05
# Mask NMS is quadratic in the number of candidates.
_MAX_CANDIDATES = 4000
# The maximum distance from a positive cell to the instance's center, in cells.
_CENTER_SAMPLING_RADIUS = 1.5
# The range of the distance from a positive cell to the farthest box edge, in cells.
_REGRESSION_RANGE = (4, 8)
# The box diagonal of the circle that outputs of 0 decode to, in cells.
_BASE_DIAGONAL = 8.0


class PolarMask(Detector):
    """An anchor-free detector in which each cell near a center regresses rays from its location."""

    default_head_depth = 4
    default_shape_loss = "polar_iou"
    default_codec_options: ClassVar[Mapping[str, Any]] = {
        "signature": "radial",
        "center": "centroid",
    }

    def build_heads(self, width: int) -> None:
        if self.codec.signature != "radial" or self.shape_loss != "polar_iou":
            raise ConfigError(
                "detector='polarmask' requires a codec with the radial signature and "
                f"shape_loss='polar_iou'. Received: signature={self.codec.signature!r}, "
                f"shape_loss={self.shape_loss!r}."
            )
        self.classes = create_output_layer("classes", width, self.num_classes, PRIOR_LOGIT)
        self.centerness = create_output_layer("centerness", width, 1)
        self.shape = create_output_layer("shape", width, self.codec.num_coefficients)

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        grid = AnchorGrid(feature_maps, self.strides)
        features = grid.flatten_features("features")[0]
        logits = self.classes(features)
        scores = tf.sigmoid(tf.reduce_max(logits, 1)) * tf.sigmoid(self.centerness(features)[:, 0])
        indices = select_top_k(scores, tf.maximum(min_score, _MIN_CANDIDATE_SCORE), _MAX_CANDIDATES)
        labels = tf.argmax(tf.gather(logits, indices), axis=1, output_type=tf.int32)
        candidates, _ = self._regress_shapes(
            grid, add_batch_index(indices), tf.gather(scores, indices), labels
        )
        return candidates

    def detect(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        """Predict one image's candidates and apply NMS by mask IoU, or box IoU if too many."""
        candidates = self.predict_candidates(feature_maps, min_score, max_detections)
        scores, labels, boxes, centers, *_ = candidates
        radii = compute_radii(candidates.decode_outlines(self.codec), centers)
        kept_indices = tf.cond(
            tf.size(scores) <= _MAX_CANDIDATES,  # The memory of mask NMS is quadratic.
            lambda: apply_mask_nms(centers, radii, boxes, scores, labels, max_detections),
            lambda: apply_box_nms(boxes, scores, labels, self.num_classes, max_detections),
        )
        return candidates.gather(kept_indices)

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        grid = AnchorGrid(feature_maps, self.strides)
        features = grid.flatten_features("features")
        instance_indices, positive_indices = self._assign_cells(grid, targets)
        matched = targets.gather(instance_indices)
        ones = tf.ones(tf.size(instance_indices))

        logits = self.classes(features)
        logit_indices = tf.concat([positive_indices, matched.labels[:, None]], axis=1)
        class_targets = tf.tensor_scatter_nd_update(tf.zeros_like(logits), logit_indices, ones)
        weights = tf.where(grid.compute_non_crowd_mask(crowd_mask)[..., None], 1.0, class_targets)
        score_total = tf.reduce_sum(weights * compute_focal_loss(logits, class_targets))

        candidates, radii = self._regress_shapes(grid, positive_indices, ones, matched.labels)
        target_radii = self._compute_target_radii(matched.outlines - candidates.centers[..., None])
        centerness = tf.sqrt(tf.reduce_min(target_radii, 1) / tf.reduce_max(target_radii, 1))
        centerness_logits = self.centerness(tf.gather_nd(features, positive_indices))[:, 0]
        score_total += tf.reduce_sum(compute_cross_entropy(centerness_logits, centerness))
        shape_total = tf.reduce_sum(centerness * compute_polar_iou_loss(radii, target_radii))
        loss = normalize_by_global_count(score_total, tf.size(instance_indices))
        loss += normalize_by_global_count(shape_total, tf.reduce_sum(centerness))
        return DetectorLossOutput(loss, candidates, instance_indices, centerness)

    def _assign_cells(
        self, grid: AnchorGrid, targets: InstanceTargets
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Assign cells by center sampling and regression range; smaller instances have priority."""
        points, strides = grid.locations[:, :2], grid.locations[:, 2]
        boxes = targets.boxes[:, None]
        edge_distances = tf.concat([points - boxes[..., :2], boxes[..., 2:] - points], axis=2)
        max_distances = tf.reduce_max(edge_distances, axis=2) / strides
        center_distances = tf.reduce_max(tf.abs(points - targets.centers[:, None]), axis=2)
        is_candidate = center_distances < _CENTER_SAMPLING_RADIUS * strides
        is_candidate &= tf.reduce_min(edge_distances, axis=2) > 0
        is_candidate &= (max_distances > _REGRESSION_RANGE[0]) | (strides == self.strides[0])
        is_candidate &= (max_distances <= _REGRESSION_RANGE[1]) | (strides == self.strides[-1])
        return grid.assign_anchors(is_candidate, -targets.areas[:, None], targets)

    def _compute_target_radii(self, outlines: tf.Tensor) -> tf.Tensor:
        """Cast rays from the origin to their farthest intersections with planar outlines."""
        ray_count = self.codec.num_points

        def cast_rays(planar_outlines: np.ndarray) -> np.ndarray:
            polygons = Polygons.from_arrays(planar_outlines.transpose(0, 2, 1))
            return np.maximum(compute_farthest_radii(polygons, ray_count), 0.01).astype(np.float32)

        return tf.reshape(tf.numpy_function(cast_rays, [outlines], tf.float32), (-1, ray_count))

    def _regress_shapes(
        self, grid: AnchorGrid, indices: tf.Tensor, scores: tf.Tensor, labels: tf.Tensor
    ) -> tuple[Candidates, tf.Tensor]:
        """Return the candidates at the `(image, cell)` indices, and their radii in pixels."""
        codec = self.codec
        locations = tf.gather(grid.locations, indices[:, 1])
        features = tf.gather_nd(grid.flatten_features("geometry"), indices)
        outputs, centers = self.shape(features), locations[:, :2]
        if codec.basis_name == "samples":
            coefficients = self.circle_coefficients * tf.exp(tf.minimum(outputs, 4))
        else:
            coefficients = self.circle_coefficients + outputs
        base_scales = _BASE_DIAGONAL * tf.tile(locations[:, 2:], [1, 2])
        radii = compute_radii(decode_outlines(codec, centers, base_scales, coefficients), centers)
        directions = compute_ray_directions(codec.num_points).T.astype(np.float32)
        outlines = centers[..., None] + tf.nn.relu(radii)[:, None] * directions
        boxes = compute_outline_boxes(outlines)
        scales = compute_box_scales(codec, boxes)
        coefficients = project_outlines(codec, outlines, centers, scales)
        return Candidates(scores, labels, boxes, centers, scales, coefficients, features), radii
