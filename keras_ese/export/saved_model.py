"""The writer of SavedModels, which TF Serving loads without custom ops or Python code.

Every input and output of every signature has one row per image, and no input has a variable
dimension other than the batch dimension. A server can therefore batch any requests together.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_ese.export.image_decoding import decode_image_file, decode_raw_pixels
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.inference.predictor import create_auto_levels
from keras_ese.models.inference_graph import TensorColumns, map_rows
from keras_ese.models.tracing import InferenceFunction, trace_inference_function
from keras_ese.results.instances import COLUMN_NAMES
from keras_ese.runtimes.manifest import serialize_manifest
from keras_ese.runtimes.signatures import WARMUP_REQUESTS_PATH, Signature, Status

_SIGNATURE_INPUT_NAMES = {
    Signature.DEFAULT: ("image_bytes",),
    Signature.WITH_MIN_SCORE: ("image_bytes", "min_score"),
    Signature.COMPACT: ("image_bytes", "min_score"),
    Signature.FROM_PIXELS: ("pixel_bytes", "shape", "levels", "min_score"),
    Signature.INFO: ("row",),
}
_WARMUP_IMAGE_SIZE = (128, 128)


def write_saved_model(
    inference_function: InferenceFunction, info: ModelInfo, output_directory: Path
) -> None:
    """Write a SavedModel with every `Signature`, and a warm-up request for each.

    Args:
        inference_function: The model's inference function, with its weights as constants.
        info: The model's metadata, which the `info` signature returns.
        output_directory: An existing, empty directory.
    """
    example_inputs = _make_example_inputs(info.scaling)
    signatures = {}
    for signature, function in _build_signature_functions(inference_function, info).items():
        input_specs = [
            tf.TensorSpec((None, *example_inputs[name].shape[1:]), example_inputs[name].dtype, name)
            for name in _SIGNATURE_INPUT_NAMES[signature]
        ]
        signatures[signature.value] = _trace_function(function, *input_specs)
    tf.saved_model.save(tf.Module(), str(output_directory), signatures)
    _write_warmup_requests(output_directory / WARMUP_REQUESTS_PATH, example_inputs)


def _build_signature_functions(
    inference_function: InferenceFunction, info: ModelInfo
) -> dict[Signature, Callable[..., TensorColumns]]:
    # All signatures call the same concrete function, so the weights are stored only once.
    detect_instances = trace_inference_function(inference_function, "float32", info.scaling)
    graph_bytes = detect_instances.graph.as_graph_def().SerializeToString(deterministic=True)
    model_id = hashlib.sha256(graph_bytes + serialize_manifest(info).encode()).hexdigest()[:16]

    auto_levels = create_auto_levels(info.scaling)

    def make_empty_columns() -> TensorColumns:
        return {
            name: tf.zeros([0, *output.shape[1:]], output.dtype)
            for name, output in detect_instances.structured_outputs.items()
        }

    def segment_pixels(
        status: tf.Tensor, pixels: tf.Tensor, min_score: tf.Tensor, levels: tf.Tensor
    ) -> TensorColumns:
        min_score = tf.where(min_score >= 0, min_score, info.min_score)
        levels = tf.where(levels[0] <= levels[1], levels, auto_levels)
        columns = tf.cond(
            status == Status.OK,
            lambda: detect_instances(pixels, min_score, levels),
            make_empty_columns,
        )
        return columns | {"status": status}

    def segment_file(data: tf.Tensor, min_score: tf.Tensor) -> TensorColumns:
        status, pixels = decode_image_file(data, info)
        return segment_pixels(status, pixels, min_score, tf.constant(auto_levels))

    def segment_raw_pixels(
        data: tf.Tensor, shape: tf.Tensor, levels: tf.Tensor, min_score: tf.Tensor
    ) -> TensorColumns:
        status, pixels = decode_raw_pixels(data, shape, info)
        return segment_pixels(status, pixels, min_score, levels)

    def map_batch(segment_row: Callable[..., TensorColumns], *inputs: tf.Tensor) -> TensorColumns:
        outputs = _pad_columns(map_rows(segment_row, *inputs))
        return outputs | {"model_id": _repeat_for_batch(model_id, inputs[0])}

    segment_files = _trace_function(
        lambda *inputs: map_batch(segment_file, *inputs),
        tf.TensorSpec([None], tf.string),
        tf.TensorSpec([None], tf.float32),
    )

    def serve_default(image_bytes: tf.Tensor) -> TensorColumns:
        outputs = segment_files(image_bytes, _repeat_for_batch(info.min_score, image_bytes))
        return _drop_columns(outputs, "model_id")

    def serve_compact(image_bytes: tf.Tensor, min_score: tf.Tensor) -> TensorColumns:
        return _drop_columns(segment_files(image_bytes, min_score), "polygons", "boxes")

    def serve_info(row: tf.Tensor) -> TensorColumns:
        metadata = {
            "class_names": list(info.class_names),
            "category_ids": np.array(info.category_ids, np.int64),
            "min_score": float(info.min_score),
            "codec_fingerprint": info.codec.fingerprint,
            "model_id": model_id,
            "description": serialize_manifest(info, model_id=model_id),
        }
        return {name: _repeat_for_batch(value, row) for name, value in metadata.items()}

    return {
        Signature.DEFAULT: serve_default,
        Signature.WITH_MIN_SCORE: lambda *inputs: segment_files(*inputs),
        Signature.COMPACT: serve_compact,
        Signature.FROM_PIXELS: lambda *inputs: map_batch(segment_raw_pixels, *inputs),
        Signature.INFO: serve_info,
    }


def _trace_function(
    function: Callable[..., TensorColumns], *input_specs: tf.TensorSpec
) -> tf.types.experimental.ConcreteFunction:
    return tf.function(function, autograph=False).get_concrete_function(*input_specs)


def _pad_columns(columns: TensorColumns) -> TensorColumns:
    """Convert columns from `(total_count, ...)` to zero-padded `(batch_size, max_count, ...)`."""
    counts = columns["num_detections"]
    positions = tf.range(tf.maximum(tf.reduce_max(counts), 0))
    row_starts = tf.cumsum(counts, exclusive=True)[:, None]
    # Padding positions index the row of zeros that `pad_column` appends.
    indices = tf.where(positions < counts[:, None], row_starts + positions, tf.reduce_sum(counts))

    def pad_column(values: tf.Tensor) -> tf.Tensor:
        zeros = tf.zeros([1, *values.shape[1:]], values.dtype)
        return tf.gather(tf.concat([values, zeros], 0), indices)

    return columns | {name: pad_column(columns[name]) for name in COLUMN_NAMES}


def _repeat_for_batch(value: object, batch: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.constant(value)[None], tf.zeros(tf.shape(batch), tf.int32))


def _drop_columns(columns: TensorColumns, *names: str) -> TensorColumns:
    return {name: values for name, values in columns.items() if name not in names}


def _make_example_inputs(scaling: InputScaling) -> dict[str, tf.Tensor]:
    """Return a batch of one row for every input name."""
    rng = np.random.default_rng(0)
    rgb_pixels = rng.integers(0, 256, (*_WARMUP_IMAGE_SIZE, 3), np.uint8)
    pixels = rng.integers(0, 256, (*_WARMUP_IMAGE_SIZE, scaling.channels), np.uint8)
    row = {
        "image_bytes": tf.io.encode_jpeg(rgb_pixels).numpy(),
        "pixel_bytes": pixels.tobytes(),
        "shape": pixels.shape,
        "levels": np.stack(
            [np.full(scaling.levels_shape[1:], level, np.float32) for level in (0, 255)]
        ),
        "min_score": 0.0,  # Any model then has detections, so the warm-up runs every op.
        "row": 0,
    }
    return {name: tf.constant(value)[None] for name, value in row.items()}


def _write_warmup_requests(path: Path, example_inputs: dict[str, tf.Tensor]) -> None:
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, input_names in _SIGNATURE_INPUT_NAMES.items():
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature.value
            for name in input_names:
                request.inputs[name].CopyFrom(tf.make_tensor_proto(example_inputs[name]))
            writer.write(log.SerializeToString())
