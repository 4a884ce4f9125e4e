"""Conversion of the inference function to an OpenVINO model, with optional quantization."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.common.extras import import_extra
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import create_auto_levels
from keras_ese.models.tracing import InferenceFunction, trace_inference_function
from keras_ese.runtimes.openvino import (
    INT8_NETWORK_FILENAME,
    MODEL_FILENAME,
    NETWORK_INPUT_NAME,
    OpenVinoPredictor,
    extract_network,
    find_ops,
    ov,
)


def write_openvino(
    inference_function: InferenceFunction,
    info: ModelInfo,
    output_directory: Path,
    int8: Sequence[np.ndarray] = (),
) -> None:
    """Write an OpenVINO model for images of any size.

    Args:
        inference_function: The model's inference function, with its weights as constants.
        info: The model's metadata.
        output_directory: An existing, empty directory.
        int8: Calibration images of shape `(height, width, channels)`. If there are any, a network
            that is quantized to 8 bits is written too.
    """
    model = ov.convert_model(trace_inference_function(inference_function, "float32", info.scaling))
    # The first Pad is the last op of the preprocessing. Its output is named here because a name
    # that is set in TensorFlow is lost in the conversion from NHWC to NCHW.
    find_ops(model, "Pad")[0].output(0).get_tensor().add_names({NETWORK_INPUT_NAME})
    for op in find_ops(model, "TopK"):
        op.set_attribute("stable", False)  # OpenVINO's stable TopK is a bubble sort.
    ov.save_model(model, output_directory / MODEL_FILENAME, compress_to_fp16=False)
    if len(int8):
        network = _quantize_network(model, info, int8)
        ov.save_model(network, output_directory / INT8_NETWORK_FILENAME, compress_to_fp16=False)


def _quantize_network(model: Any, info: ModelInfo, images: Sequence[np.ndarray]) -> Any:
    """Return the network of `model` in 8 bits, with activation ranges calibrated on `images`."""
    nncf = import_extra("nncf", "int8")
    predictor = OpenVinoPredictor(model, info)
    levels = create_auto_levels(info.scaling)
    dataset = nncf.Dataset(images, lambda pixels: predictor.preprocess(pixels, levels).copy())
    # Bias correction requires all images to have the same size.
    parameters = nncf.AdvancedQuantizationParameters(disable_bias_correction=True)
    network = extract_network(model)
    # The first layer is not quantized, because OpenVINO has no 8-bit kernel for grayscale input.
    first_convolution = find_ops(network, "Convolution")[0]
    with redirect_stdout(sys.stderr):
        return nncf.quantize(
            network,
            dataset,
            ignored_scope=nncf.Scope([first_convolution.friendly_name]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            advanced_parameters=parameters,
        )
