"""An OpenVINO model with dynamic shapes that is recompiled for its frequent input shapes."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_ese.common.concurrency import get_thread_limit

type InputShapes = tuple[tuple[int, ...], ...]

# The number of calls with the same shapes after which a static model is compiled. The time that
# it would have saved over these calls is about equal to its compilation time.
STATIC_SHAPE_MIN_CALLS = 100
# Each static model allocates its own buffers, so this limits memory use.
MAX_STATIC_SHAPES = 3


class CompiledStage:
    """One stage of the inference graph, compiled for the CPU. It is not thread-safe.

    Static models are faster than the dynamic model. They are compiled on a background thread, and
    calls use the dynamic model until then.

    Args:
        ov_core: An `openvino.Core`.
        model: An `openvino.Model` with dynamic input shapes.
        use_float32: Whether to compute in float32 even if the CPU supports bfloat16.

    Attributes:
        static_requests: The future infer request of each static model, by its input shapes.
    """

    def __init__(self, ov_core: Any, model: Any, use_float32: bool = True) -> None:
        self._ov_core = ov_core
        self._model = model
        # The default on ARM is float16, whose narrow range can overflow.
        default_precision = ov_core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        use_bfloat16 = default_precision == "bf16" and not use_float32
        self._compile_config = {
            "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": get_thread_limit(),
            "ENABLE_CPU_PINNING": False,
        }
        self._dynamic_request = self._compile_model(model)
        self._call_counts: Counter[InputShapes] = Counter()
        self._executor = ThreadPoolExecutor(1)
        self.static_requests: dict[InputShapes, Future[Any]] = {}

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Run the model and return its outputs, in buffers that the next call overwrites."""
        shapes = tuple(array.shape for array in inputs)
        if len(self.static_requests) < MAX_STATIC_SHAPES:
            self._call_counts[shapes] += 1
            if self._call_counts[shapes] == STATIC_SHAPE_MIN_CALLS:
                self.static_requests[shapes] = self._executor.submit(self._compile_static, shapes)
        future = self.static_requests.get(shapes)
        request = future.result() if future and future.done() else self._dynamic_request
        return request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()

    def _compile_static(self, shapes: InputShapes) -> Any:
        model = self._model.clone()
        model.reshape({index: list(shape) for index, shape in enumerate(shapes) if shape})
        return self._compile_model(model)

    def _compile_model(self, model: Any) -> Any:
        compiled_model = self._ov_core.compile_model(model, "CPU", self._compile_config)
        return compiled_model.create_infer_request()
