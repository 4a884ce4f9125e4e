"""The predictor for OpenVINO exports. It does not import TensorFlow."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.common.extras import import_extra
from keras_ese.errors import ModelError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.results.instances import COLUMN_NAMES
from keras_ese.runtimes.openvino_stage import CompiledStage

# OpenVINO sends telemetry when it is imported, unless this module cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
ov = import_extra("openvino", "openvino")

MODEL_FILENAME = "model.xml"
# If this file exists, it replaces the network subgraph of `MODEL_FILENAME`.
INT8_NETWORK_FILENAME = "network_int8.xml"

NETWORK_INPUT_NAME = "network_input"
_RESOLVED_LEVELS_NAME = "resolved_levels"
_NETWORK_OUTPUT_PREFIX = "network_output"


def load_openvino(version_directory: Path, info: ModelInfo) -> Predictor:
    """Load an OpenVINO export for inference on the CPU, with its 8-bit network if it has one.

    Raises:
        ModelError: If a model file is missing or corrupt.
    """
    model_path = version_directory / MODEL_FILENAME
    int8_path = version_directory / INT8_NETWORK_FILENAME
    try:
        read_model = ov.Core().read_model
        model = read_model(model_path)
        int8_network = read_model(int8_path) if int8_path.exists() else None
        return OpenVinoPredictor(model, info, int8_network)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"{model_path} cannot be loaded: {reason}") from error


class OpenVinoPredictor(Predictor):
    """A predictor that runs preprocessing, the network and postprocessing as separate stages.

    The network runs in the CPU's fastest precision, such as bfloat16. That is too imprecise for
    pixel values and coordinates, so the other two stages run in float32.

    Args:
        model: The whole inference graph, as an `openvino.Model`.
        info: The model's metadata.
        network: An `openvino.Model` that replaces the network subgraph of `model`.
    """

    downscale_threshold = 1

    def __init__(self, model: Any, info: ModelInfo, network: Any = None) -> None:
        self.info = info
        self._lock = threading.Lock()
        ov_core = ov.Core()
        self._network = CompiledStage(ov_core, network or extract_network(model), use_float32=False)
        input_names = [*_get_network_output_names(model), "pixels", "min_score"]
        self._postprocessing = CompiledStage(
            ov_core, _extract_subgraph(model, input_names, COLUMN_NAMES)
        )

        # NumPy measures robust levels faster than the graph does, so that subgraph is bypassed.
        self._uses_numpy_levels = info.scaling.intensity == "robust"
        levels_name = _RESOLVED_LEVELS_NAME if self._uses_numpy_levels else "levels"

        @cache
        def get_preprocessing_stage(dtype: str, needs_resize: bool) -> CompiledStage:
            subgraph = _extract_preprocessing(model, dtype, needs_resize, levels_name)
            return CompiledStage(ov_core, subgraph)

        self._get_preprocessing_stage = get_preprocessing_stage

    def preprocess(self, pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Normalize, resize and pad an image.

        Args:
            pixels: Array of shape `(height, width, channels)`.
            levels: The intensities of black and white, or NaNs to measure them.

        Returns:
            The network's input, in a buffer that the next call overwrites.
        """
        if self._uses_numpy_levels and np.isnan(levels).any():
            levels = self.info.scaling.measure_levels(pixels)
        pixels = np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)
        needs_resize = self.info.scaling.compute_resize_factor(*pixels.shape[:2]) != 1
        stage = self._get_preprocessing_stage(pixels.dtype.name, needs_resize)
        return stage(pixels, levels)[0]

    def run(
        self, pixels: np.ndarray, min_score: float, levels: np.ndarray
    ) -> dict[str, np.ndarray]:
        dummy_pixels = np.empty(pixels.shape, np.float32)  # Postprocessing reads only the shape.
        with self._lock:
            feature_maps = self._network(self.preprocess(pixels, levels))
            outputs = self._postprocessing(
                *feature_maps, dummy_pixels, np.array(min_score, np.float32)
            )
            return {name: values.copy() for name, values in zip(COLUMN_NAMES, outputs, strict=True)}


def find_ops(model: Any, type_name: str) -> list[Any]:
    """Return the ops of an `openvino.Model` whose type is `type_name`, in topological order."""
    return [op for op in model.get_ordered_ops() if op.get_type_name() == type_name]


def extract_network(model: Any) -> Any:
    """Return the inference graph `model` without its preprocessing and postprocessing."""
    return _extract_subgraph(model, [NETWORK_INPUT_NAME], _get_network_output_names(model))


def _extract_preprocessing(model: Any, dtype: str, needs_resize: bool, levels_name: str) -> Any:
    """Return the preprocessing subgraph of `model`, for pixels of type `dtype`."""
    processor = ov.preprocess.PrePostProcessor(model.clone())
    processor.input("pixels").tensor().set_element_type(ov.Type(np.dtype(dtype)))
    subgraph = _extract_subgraph(processor.build(), ["pixels", levels_name], [NETWORK_INPUT_NAME])
    if not needs_resize:  # OpenVINO does not skip a resize whose factor is 1.
        for op in find_ops(subgraph, "Interpolate"):
            op.output(0).replace(op.input_value(0))
        subgraph.validate_nodes_and_infer_types()
    return subgraph


def _extract_subgraph(model: Any, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
    """Return a copy of the subgraph of `model` between the named tensors."""
    model = model.clone()
    tensors = _get_tensors_by_name(model)
    parameters = []
    for name in input_names:
        tensor = tensors[name]
        parameter = ov.op.Parameter(tensor.element_type, tensor.partial_shape)
        for consumer in tensor.get_target_inputs():
            consumer.replace_source_output(parameter.output(0))
        parameters.append(parameter)
    return ov.Model([tensors[name] for name in output_names], parameters)


def _get_network_output_names(model: Any) -> list[str]:
    names = _get_tensors_by_name(model)
    return sorted(name for name in names if name.startswith(_NETWORK_OUTPUT_PREFIX))


def _get_tensors_by_name(model: Any) -> dict[str, Any]:
    ops = [op for op in model.get_ordered_ops() if op.get_type_name() != "Result"]
    outputs = [output for op in ops for output in op.outputs()]
    return {name.removesuffix(":0"): output for output in outputs for name in output.names}
