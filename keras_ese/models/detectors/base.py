"""The interface of all detectors, and the decoding of head outputs into shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ese.layers.contour import compute_box_scales, decode_outlines
from keras_ese.layers.nms import apply_box_nms
from keras_ese.models.necks import NetworkOutputs, Pyramid, build_fpn
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.signatures import compute_ray_directions

# The network's `(batch, rows, columns, channels)` outputs, by name `<kind>_<stride>`.
type FeatureMaps = dict[str, tf.Tensor]

# The logit of an initial score of 0.01.
PRIOR_LOGIT = -4.6
# `select_top_k` keeps every candidate with at least this score.
_MIN_UNLIMITED_SCORE = 0.1


class Candidates(NamedTuple):
    """A detector's `n` predictions. Coordinates are in network pixels.

    Attributes:
        scores: `(n,)`.
        labels: `(n,)` class indices.
        boxes: `(n, 4)`, as `(x0, y0, x1, y1)`.
        centers: `(n, 2)`.
        scales: `(n, 2)`.
        coefficients: `(n, codec.num_coefficients)`.
        features: `(n, detector.feature_width)`, which condition the contour refinement.
    """

    scores: tf.Tensor
    labels: tf.Tensor
    boxes: tf.Tensor
    centers: tf.Tensor
    scales: tf.Tensor
    coefficients: tf.Tensor
    features: tf.Tensor

    def gather(self, indices: tf.Tensor) -> Candidates:
        """Return the candidates at `indices`."""
        return Candidates(*(tf.gather(column, indices) for column in self))

    def decode_outlines(self, codec: Codec) -> tf.Tensor:
        """Decode the `(n, 2, codec.num_points)` planar outlines."""
        return decode_outlines(codec, self.centers, self.scales, self.coefficients)


class DetectorLossOutput(NamedTuple):
    """A detector's loss on one batch, and its positive samples.

    Attributes:
        loss: A scalar.
        candidates: The `n` predictions that received a shape loss.
        instance_indices: `(n,)`, the index of the target that each candidate is matched to.
        weights: `(n,)`, each candidate's weight in the shape loss.
    """

    loss: tf.Tensor
    candidates: Candidates
    instance_indices: tf.Tensor
    weights: tf.Tensor

    def sample_one_per_instance(self, instance_count: tf.Tensor) -> tuple[Candidates, tf.Tensor]:
        """Sample one candidate for each matched instance, favoring large weights.

        Returns:
            The sampled candidates, and their instance indices.
        """
        priorities = self.weights * tf.random.uniform(tf.shape(self.weights), 0.5, 1)
        maxima = tf.math.unsorted_segment_max(priorities, self.instance_indices, instance_count)
        indices = tf.where(priorities >= tf.gather(maxima, self.instance_indices))[:, 0]
        return self.candidates.gather(indices), tf.gather(self.instance_indices, indices)


class Detector(keras.layers.Layer):
    """The base class of detection heads, which map feature maps to `Candidates`.

    `.keras` files store each head layer under its attribute name, such as `detector/classes`.
    Renaming such an attribute, or also keeping the layer in a list, breaks stored models.

    Args:
        codec: The codec whose coefficients the detector predicts.
        num_classes: The number of classes.
        strides: The strides of the feature maps, in ascending order.
        width: The channel count of the feature maps.
        anchors: Anchor widths and heights in network pixels: the same number for each stride,
            in the order of `strides`. Empty for an anchor-free detector.
        shape_loss: A loss name that `compute_shape_loss` accepts.
        **kwargs: Arguments of `keras.layers.Layer`.

    Attributes:
        default_head_depth: The default of the `head_depth` option.
        default_shape_loss: The default of the `shape_loss` option.
        default_codec_options: The arguments of `Codec.fit`, if the user passes no codec.
        max_stride: The largest stride that the neck supports, or `None` for no limit.
        uses_anchors: Whether the detector requires `anchors`.
        is_portable: Whether its ops are known to convert to OpenVINO and ONNX.
        requires_detection_limit: Whether its candidates are too many to process without a limit.
        feature_width: The length of a candidate's `features`.
        classes: The classification head, with one logit per class (and anchor).
        shape: The head that outputs the shape coefficients.
    """

    default_head_depth: ClassVar[int]
    default_shape_loss: ClassVar[str]
    default_codec_options: ClassVar[Mapping[str, Any]] = {}
    max_stride: ClassVar[int | None] = None
    uses_anchors: ClassVar[bool] = False
    is_portable: ClassVar[bool] = False
    requires_detection_limit: ClassVar[bool] = True

    classes: keras.layers.Dense
    shape: keras.layers.Dense

    def __init__(
        self,
        codec: Codec,
        num_classes: int,
        strides: Sequence[int],
        width: int,
        anchors: Sequence[tuple[float, float]],
        shape_loss: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.codec = codec
        self.num_classes = num_classes
        self.shape_loss = shape_loss
        self.strides = tuple(strides)
        self.anchor_sizes = np.array(anchors, np.float32).reshape(len(strides), -1, 2)
        self.anchors_per_cell = self.anchor_sizes.shape[1]
        self.feature_width = width
        # Coefficients are predicted relative to these, so that outputs of 0 decode to a circle.
        self.circle_coefficients = codec.encode(compute_ray_directions(64)[None]).coefficients[0]
        self.build_heads(width)
        self.built = True

    @staticmethod
    def build_feature_maps(
        pyramid: Pyramid, merged_pyramid: Pyramid, strides: Sequence[int], width: int, depth: int
    ) -> NetworkOutputs:
        """Build the network layers that output this detector's feature maps.

        The default is an FPN with a classification tower (`features`) and a regression tower
        (`geometry`).

        Args:
            pyramid: The backbone's feature maps.
            merged_pyramid: The outputs of `build_light_neck` on `pyramid`.
            strides: The output strides, in ascending order.
            width: The channel count of the outputs.
            depth: The `head_depth` option.
        """
        return build_fpn(pyramid, strides, width, {"features": depth, "geometry": depth})

    @staticmethod
    def compute_default_anchors(strides: Sequence[int], box_sizes: np.ndarray) -> np.ndarray:
        """Compute the default of the `anchors` option. Required if `uses_anchors` is set.

        Args:
            strides: The detector's strides, in ascending order.
            box_sizes: `(instances, 2)`, the training boxes' widths and heights in network pixels.

        Returns:
            Widths and heights of shape `(len(strides) * anchors_per_cell, 2)`.
        """
        raise NotImplementedError

    def build_heads(self, width: int) -> None:
        """Create the head layers, for feature maps with `width` channels."""
        raise NotImplementedError

    def get_head_layers(self) -> list[keras.layers.Dense]:
        """Return the layers that `build_heads` created."""
        return [value for value in vars(self).values() if isinstance(value, keras.layers.Dense)]

    def predict_candidates(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        """Predict one image's candidates before NMS. The arguments are those of `detect`."""
        raise NotImplementedError

    def compute_loss(
        self, feature_maps: FeatureMaps, targets: InstanceTargets, crowd_mask: tf.Tensor
    ) -> DetectorLossOutput:
        """Assign the targets and compute the loss of a batch.

        Args:
            feature_maps: The network's outputs.
            targets: The batch's ground-truth instances.
            crowd_mask: `(batch, rows, columns, 1)` at the finest stride: 1 in crowd regions,
                which are not trained as background, and 0 elsewhere.
        """
        raise NotImplementedError

    def detect(
        self, feature_maps: FeatureMaps, min_score: tf.Tensor, max_detections: tf.Tensor
    ) -> Candidates:
        """Predict one image's candidates and apply NMS.

        Args:
            feature_maps: The network's outputs for a batch of one image.
            min_score: The scalar score threshold.
            max_detections: The scalar maximum number of results.

        Returns:
            The detections, by descending score.
        """
        candidates = self.predict_candidates(feature_maps, min_score, max_detections)
        kept_indices = apply_box_nms(
            candidates.boxes, candidates.scores, candidates.labels, self.num_classes, max_detections
        )
        return candidates.gather(kept_indices)

    def _create_candidates(
        self,
        scores: tf.Tensor,
        labels: tf.Tensor,
        boxes: tf.Tensor,
        shape_outputs: tf.Tensor,
        features: tf.Tensor,
    ) -> Candidates:
        """Decode `shape_outputs`: the center's offset in box sizes, then the coefficients."""
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        if self.codec.signature != "outline":
            centers += shape_outputs[:, :2] * tf.stop_gradient(boxes[:, 2:] - boxes[:, :2])
        scales = compute_box_scales(self.codec, boxes)
        coefficients = shape_outputs[:, 2:] + self.circle_coefficients
        return Candidates(scores, labels, boxes, centers, scales, coefficients, features)


def create_output_layer(
    name: str, input_width: int, units: int, initial_bias: float = 0.0
) -> keras.layers.Dense:
    """Create a built linear layer whose initial outputs are about `initial_bias`.

    Its name gets the prefix `output_`, for which the default optimizer uses AdamW, not Muon.
    """
    return _create_dense_layer(
        input_width,
        units,
        kernel_initializer=(
            keras.initializers.RandomNormal(stddev=0.01) if initial_bias else "zeros"
        ),
        bias_initializer=keras.initializers.Constant(initial_bias),
        name=f"output_{name}",
    )


def create_hidden_layer(name: str, input_width: int, units: int) -> keras.layers.Dense:
    """Create a built dense layer with a ReLU activation."""
    return _create_dense_layer(
        input_width, units, activation="relu", kernel_initializer="he_normal", name=name
    )


def _create_dense_layer(input_width: int, units: int, **kwargs: Any) -> keras.layers.Dense:
    layer = keras.layers.Dense(units, dtype="float32", **kwargs)
    layer.build((None, input_width))
    return layer


def select_top_k(scores: tf.Tensor, min_score: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
    """Return the indices of the `(n,)` scores that reach `min_score`, by descending score.

    Only low scores are limited to `k` results. An object has many candidates before NMS, so a
    limit on all of them would remove objects while the result is far below `max_detections`.
    """
    k = tf.maximum(k, count_scores(scores, _MIN_UNLIMITED_SCORE))
    return tf.math.top_k(scores, tf.minimum(count_scores(scores, min_score), k)).indices


def count_scores(scores: tf.Tensor, min_score: tf.Tensor | float) -> tf.Tensor:
    """Count the elements of `scores` that reach `min_score`."""
    return tf.reduce_sum(tf.cast(scores >= min_score, tf.int32))
