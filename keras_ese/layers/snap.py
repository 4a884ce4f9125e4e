"""Contour refinement ("snapping"): moving each outline point along its normal onto the edge."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

FIELD_CHANNELS = 8

# Circular filters along an outline, as `{point offset: weight}`.
_SMOOTHING_TAPS = {-1: 0.25, 0: 0.5, 1: 0.25}
_TANGENT_TAPS = {-2: -1.0, -1: -2.0, 1: 2.0, 2: 1.0}


class SnapStep(NamedTuple):
    """One refinement iteration.

    Attributes:
        outlines: `(instances, 2, points)`, the input of the iteration.
        normals: `(instances, 2, points)`, outward unit vectors.
        offsets: `(instances, points)`, the predicted displacements along `normals`, in pixels.
    """

    outlines: tf.Tensor
    normals: tf.Tensor
    offsets: tf.Tensor


class SnapOutput(NamedTuple):
    """The output of `Snap`.

    Attributes:
        outlines: `(instances, 2, points)`, the refined outlines.
        quality_logits: `(instances,)`, the predicted quality of each refined outline.
        steps: The intermediate results, for the loss.
    """

    outlines: tf.Tensor
    quality_logits: tf.Tensor
    steps: list[SnapStep]


@keras.saving.register_keras_serializable("keras_ese")
class Snap(keras.layers.Layer):
    """Iterative contour refinement from a feature map (the field) that all instances share.

    At each outline point, the layer samples the field bilinearly, weights the channels by a gate
    computed from the point's normal and the instance's features, and moves the point along its
    normal by their sum. The gates differ per instance, so touching or nested instances get
    different offsets at the same pixel. The layer also predicts each refined outline's quality.

    Args:
        stride: The field's stride, in network pixels.
        steps: The number of refinement iterations, at least 1.
        **kwargs: Arguments of `keras.layers.Layer`.

    Attributes:
        field_name: The key of the field in the network's outputs.
    """

    def __init__(self, stride: int, steps: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride
        self.steps = steps
        self.field_name = f"field_{stride}"

    def build(self, features_shape: tuple[None, int]) -> None:
        # `.keras` files identify these weights by their order. The `output_` prefix selects AdamW.
        feature_width = features_shape[-1]
        # Initially, channel 0 acts as a signed distance and channels 1 and 2 as an offset vector.
        initial_gates = np.eye(3, FIELD_CHANNELS, dtype=np.float32)
        self.gate_bias = self.add_weight(
            (FIELD_CHANNELS,), lambda *_, **__: initial_gates[0], name="bias"
        )
        self.normal_gate = self.add_weight(
            (2, FIELD_CHANNELS), lambda *_, **__: initial_gates[1:], name="output_normal"
        )
        self.instance_gate = self.add_weight(
            (feature_width, FIELD_CHANNELS),
            keras.initializers.RandomNormal(stddev=0.01),
            name="output_object",
        )
        self.quality_kernel = self.add_weight(
            (feature_width + FIELD_CHANNELS + 1, 1), "zeros", name="output_rating"
        )

    def call(
        self,
        features: tf.Tensor,
        outlines: tf.Tensor,
        field: tf.Tensor,
        image_extent: tf.Tensor,
        image_indices: tf.Tensor | None = None,
    ) -> SnapOutput:
        """Refine outlines and predict their quality.

        Args:
            features: `(instances, feature_width)`.
            outlines: `(instances, 2, points)`, clockwise, in network pixels.
            field: `(batch, rows, columns, FIELD_CHANNELS)`.
            image_extent: The `(width, height)` to which outlines are clipped.
            image_indices: `(instances,)`, each instance's index in the batch. Required if the
                batch has more than one image.
        """
        point_count = outlines.shape[-1]
        instance_gates = tf.nn.bias_add(tf.matmul(features, self.instance_gate), self.gate_bias)
        # Arithmetic on flat vectors is several times faster than along a short last axis.
        instance_gates = tf.reshape(tf.tile(instance_gates, [1, point_count]), [-1])
        steps: list[SnapStep] = []
        for _ in range(self.steps):
            if steps:  # Smoothing evens the point spacing and keeps kinks from being amplified.
                outlines = _filter_outlines(outlines, _SMOOTHING_TAPS)
            outlines = tf.stop_gradient(_clip_outlines(outlines, image_extent))
            normal_xy = _compute_normals(outlines)
            corner_values, corner_weights = _gather_bilinear_corners(
                field, outlines / self.stride - 0.5, image_indices
            )
            gates = tf.matmul(tf.reshape(tf.stack(normal_xy, axis=-1), (-1, 2)), self.normal_gate)
            gates = tf.reshape(gates, [-1]) + instance_gates
            gated_values = tf.reshape(corner_values * gates, (-1, FIELD_CHANNELS))
            offsets = tf.matmul(gated_values, tf.fill((FIELD_CHANNELS, 1), float(self.stride)))
            offsets = tf.add_n(tf.unstack(tf.reshape(offsets, (4, -1)) * corner_weights))
            normals, offsets = tf.stack(normal_xy, axis=1), tf.reshape(offsets, (-1, point_count))
            steps.append(SnapStep(outlines, normals, offsets))
            outlines = outlines + normals * offsets[:, None]
        quality_logits = self._predict_quality(features, corner_values, steps[0].offsets)
        return SnapOutput(_clip_outlines(outlines, image_extent), quality_logits, steps)

    def _predict_quality(
        self, features: tf.Tensor, corner_values: tf.Tensor, first_offsets: tf.Tensor
    ) -> tf.Tensor:
        """Predict logits from the features, the mean field value and the mean first offset."""
        point_count = first_offsets.shape[-1]
        identity = np.eye(FIELD_CHANNELS, dtype=np.float32)
        averaging_matrix = np.tile(identity / (4 * point_count), (point_count, 1))
        corner_sums = tf.add_n(tf.unstack(corner_values))
        inputs = [
            features,
            tf.reshape(corner_sums, (-1, point_count * FIELD_CHANNELS)) @ averaging_matrix,
            tf.stop_gradient(tf.reduce_mean(tf.abs(first_offsets), axis=1, keepdims=True)),
        ]
        return tf.matmul(tf.concat(inputs, axis=1), self.quality_kernel)[:, 0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"stride": self.stride, "steps": self.steps}


def _clip_outlines(outlines: tf.Tensor, image_extent: tf.Tensor) -> tf.Tensor:
    shape = (2, outlines.shape[-1])
    return tf.minimum(tf.nn.relu(outlines), tf.broadcast_to(image_extent[:, None], shape))


def _filter_outlines(outlines: tf.Tensor, taps: dict[int, float]) -> tf.Tensor:
    """Apply a circular filter along each outline, as one matrix product."""
    point_count = outlines.shape[-1]
    identity = np.eye(point_count, dtype=np.float32)
    matrix = sum(weight * np.roll(identity, offset, axis=0) for offset, weight in taps.items())
    filtered = tf.matmul(tf.reshape(outlines, (-1, point_count)), matrix)
    return tf.reshape(filtered, (-1, 2, point_count))


def _compute_normals(outlines: tf.Tensor) -> list[tf.Tensor]:
    """Compute the x and y components of the outward unit normals, each `(instances, points)`."""
    dx, dy = tf.unstack(_filter_outlines(outlines, _TANGENT_TAPS), axis=1)
    inverse_length = tf.math.rsqrt(dx * dx + dy * dy + 1e-6)
    return [dy * inverse_length, -dx * inverse_length]


def _gather_bilinear_corners(
    field: tf.Tensor, points: tf.Tensor, image_indices: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Gather the four field cells around each point, with their bilinear weights."""
    # `points` are in cells. At the border of the field, the weights extrapolate.
    row_count, column_count = tf.shape(field)[1], tf.shape(field)[2]
    x, y = tf.unstack(points, axis=1)
    left = tf.minimum(tf.cast(x, tf.int32), column_count - 2)  # The cast truncates -0.5 to 0.
    top = tf.minimum(tf.cast(y, tf.int32), row_count - 2)
    top_left_indices = top * column_count + left
    if image_indices is not None:
        top_left_indices += image_indices[:, None] * (row_count * column_count)
    top_left_indices = tf.reshape(top_left_indices, [-1])
    dx = tf.reshape(x - tf.cast(left, tf.float32), [-1])
    dy = tf.reshape(y - tf.cast(top, tf.float32), [-1])
    dxy = dx * dy
    weights = tf.stack([1 - dx - dy + dxy, dx - dxy, dy - dxy, dxy])  # (4, instances * points)
    indices = top_left_indices + tf.stack([0, 1, column_count, column_count + 1])[:, None]
    values = tf.gather(tf.reshape(field, (-1, FIELD_CHANNELS)), indices)
    return tf.reshape(values, (4, -1)), weights  # values: (4, instances * points * channels)
