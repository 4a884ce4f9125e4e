"""The predictor for ONNX exports. It does not import TensorFlow."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.common.concurrency import get_thread_limit
from keras_ese.common.extras import import_extra
from keras_ese.errors import ModelError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.results.instances import COLUMN_NAMES

MODEL_FILENAME = "model.onnx"


def load_onnx(version_directory: Path, info: ModelInfo) -> Predictor:
    """Load an ONNX export for inference on the CPU.

    Raises:
        ModelError: If the model file is missing or corrupt.
    """
    onnxruntime = import_extra("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()  # For a program that imported it before keras_ese.
    options = onnxruntime.SessionOptions()
    # Without an explicit count, it pins a thread to every core, even outside the CPU affinity.
    options.intra_op_num_threads = get_thread_limit()
    model_path = version_directory / MODEL_FILENAME
    try:
        session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise ModelError(f"{model_path} cannot be loaded: {error}") from error
    return OnnxPredictor(session, info)


class OnnxPredictor(Predictor):
    """A predictor that runs the inference graph in an `onnxruntime.InferenceSession`."""

    def __init__(self, session: Any, info: ModelInfo) -> None:
        self.info = info
        self._session = session

    def run(
        self, pixels: np.ndarray, min_score: float, levels: np.ndarray
    ) -> dict[str, np.ndarray]:
        inputs = {"pixels": pixels, "min_score": min_score, "levels": levels}
        feeds = {name: np.asarray(value, np.float32) for name, value in inputs.items()}
        outputs = self._session.run(list(COLUMN_NAMES), feeds)
        return dict(zip(COLUMN_NAMES, outputs, strict=True))
