"""The inference graph, from pixels to outlines. `predict`, `segment` and every export run it."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_ese.inference.model_info import DETECTION_AREA, ModelInfo
from keras_ese.layers.contour import (
    compute_box_scales,
    compute_outline_boxes,
    decode_outlines,
    project_outlines,
)
from keras_ese.layers.preprocessing import preprocess_image
from keras_ese.layers.snap import Snap
from keras_ese.models.detectors import Detector
from keras_ese.models.detectors.base import FeatureMaps
from keras_ese.models.network import get_top_stride

type TensorColumns = dict[str, tf.Tensor]

# The final score is `detector score * outline quality ** _QUALITY_EXPONENT`.
_QUALITY_EXPONENT = 0.35


def detect_instances(
    network: keras.Model,
    detector: Detector,
    snap: Snap | None,
    info: ModelInfo,
    pixels: tf.Tensor,
    min_score: tf.Tensor,
    levels: tf.Tensor,
) -> TensorColumns:
    """Preprocess one image, run the model on it and decode the instances.

    Args:
        network: The model from `build_network`.
        detector: The detection head.
        snap: The contour refinement layer, or `None` to skip refinement.
        info: The codec, the input scaling and the detection limit.
        pixels: `(height, width, channels)`, of any numeric dtype.
        min_score: The scalar score threshold.
        levels: The intensities that map to 0 and 1, or NaNs to measure them.

    Returns:
        The columns of `Instances`, in the original image's pixels, by descending score.
    """
    codec = info.codec
    size_multiple = get_top_stride(detector.strides)
    image, size, padded_size = preprocess_image(pixels, levels, info.scaling, size_multiple)
    image_extent = tf.cast(tf.gather(size, [1, 0]), tf.float32)
    feature_maps = _name_network_outputs(network(image, training=False), padded_size)
    if info.max_detections is None:
        # One for each cell of the finest level. Some runtimes allocate this many indices.
        max_detections = tf.reduce_prod(padded_size // detector.strides[0])
    else:
        area_ratio = tf.maximum(tf.reduce_prod(image_extent) / DETECTION_AREA, 1)
        max_detections = tf.cast(info.max_detections * area_ratio, tf.int32)
    detections = detector.detect(feature_maps, min_score, max_detections)

    scores, labels, _, centers, scales, coefficients, features = detections
    outlines = decode_outlines(codec, centers, scales, coefficients)
    if snap is None:
        boxes = compute_outline_boxes(outlines)
    else:
        field = feature_maps[snap.field_name]
        outlines, quality_logits, _ = snap(features, outlines, field, image_extent)
        scores *= tf.pow(tf.sigmoid(quality_logits), _QUALITY_EXPONENT)
        boxes = compute_outline_boxes(outlines)
        scales = compute_box_scales(codec, boxes)
        if codec.signature == "outline":
            centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        coefficients = project_outlines(codec, outlines, centers, scales)

    boxes = tf.minimum(tf.nn.relu(boxes), tf.tile(image_extent, [2]))
    kept_indices = _select_detections(boxes, scores, min_score)
    # Original pixels per network pixel, along x and y.
    pixel_ratio = tf.cast(tf.gather(tf.shape(pixels), [1, 0]), tf.float32) / image_extent
    columns = {
        "polygons": tf.transpose(outlines * pixel_ratio[:, None], (0, 2, 1)),
        "boxes": boxes * tf.tile(pixel_ratio, [2]),
        "scores": scores,
        "labels": labels,
        "centers": centers * pixel_ratio,
        "scales": scales * pixel_ratio,
        "coefficients": coefficients,
    }
    return {name: tf.gather(column, kept_indices) for name, column in columns.items()}


def _name_network_outputs(feature_maps: FeatureMaps, padded_size: tf.Tensor) -> FeatureMaps:
    """Name each feature map's tensor `network_output_<name>`."""
    # A runtime may split the graph at these names to run the network in lower precision. The
    # shapes are recomputed here because a converter would read them from inside the network.
    named_maps = {}
    for name, feature_map in feature_maps.items():
        stride = int(name.rpartition("_")[2])
        map_size = (padded_size + stride - 1) // stride
        shape = (1, map_size[0], map_size[1], feature_map.shape[-1])
        named_maps[name] = tf.reshape(
            tf.identity(feature_map, name=f"network_output_{name}"), shape
        )
    return named_maps


def _select_detections(boxes: tf.Tensor, scores: tf.Tensor, min_score: tf.Tensor) -> tf.Tensor:
    """Return the indices of non-empty boxes that reach `min_score`, by descending score."""
    # A detection in the padding has an empty box after clipping to the image.
    is_visible = tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) > 0.5
    masked_scores = tf.where(is_visible & (scores >= min_score), scores, -1.0)
    count = tf.reduce_sum(tf.cast(masked_scores >= 0, tf.int32))
    return tf.math.top_k(tf.concat([masked_scores, [-1.0]], axis=0), count + 1).indices[:count]


def map_rows(function: Callable[..., TensorColumns], *batches: tf.Tensor) -> TensorColumns:
    """Apply `function` to each row of the batches, and concatenate the results.

    Args:
        function: Maps one row of each batch to columns that include `"scores"`.
        *batches: Tensors with the same first dimension.

    Returns:
        The columns concatenated along axis 0, plus `"num_detections"`. That entry and every
        scalar output of `function` have shape `(batch,)`.
    """

    def process_row(*row: tf.Tensor) -> TensorColumns:
        columns = function(*row)
        columns = columns | {"num_detections": tf.size(columns["scores"])}
        return {
            name: column if column.shape.rank else column[None] for name, column in columns.items()
        }

    row_specs = [tf.TensorSpec(batch.shape[1:], batch.dtype) for batch in batches]
    row_function = tf.function(process_row, autograph=False).get_concrete_function(*row_specs)

    def append_row(index: tf.Tensor, results: TensorColumns) -> tuple[tf.Tensor, TensorColumns]:
        columns = row_function(*(batch[index] for batch in batches))
        return index + 1, {name: tf.concat([results[name], columns[name]], 0) for name in results}

    empty_results, result_shapes = {}, {}
    for name, output in row_function.structured_outputs.items():
        empty_results[name] = tf.zeros([0, *output.shape[1:]], output.dtype)
        result_shapes[name] = tf.TensorShape([None, *output.shape[1:]])
    batch_size = tf.shape(batches[0])[0]
    _, results = tf.while_loop(
        lambda index, _: index < batch_size,
        append_row,
        (0, empty_results),
        shape_invariants=(tf.TensorShape([]), result_shapes),
        parallel_iterations=1,
    )
    return results
