"""Conversion of the inference function to an ONNX model."""

from pathlib import Path

import tensorflow as tf

from keras_ese.common.extras import import_extra
from keras_ese.inference.model_info import ModelInfo
from keras_ese.models.tracing import InferenceFunction, get_input_specs
from keras_ese.runtimes.onnx import MODEL_FILENAME

_OPSET_VERSION = 17


def write_onnx(
    inference_function: InferenceFunction, info: ModelInfo, output_directory: Path
) -> None:
    """Write an ONNX model for float32 images of any size.

    Args:
        inference_function: The model's inference function, with its weights as constants.
        info: The model's metadata.
        output_directory: An existing, empty directory.
    """
    converter = import_extra("tf2onnx.convert", "onnx")
    converter.from_function(
        tf.function(inference_function, autograph=False),
        get_input_specs("float32", info.scaling),
        opset=_OPSET_VERSION,
        output_path=str(output_directory / MODEL_FILENAME),
    )
