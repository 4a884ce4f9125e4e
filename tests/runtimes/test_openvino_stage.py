"""Static-shape compilation in `CompiledStage`."""

from unittest.mock import Mock

import numpy as np
import pytest

from keras_ese.runtimes.openvino import ov
from keras_ese.runtimes.openvino_stage import (
    MAX_STATIC_SHAPES,
    STATIC_SHAPE_MIN_CALLS,
    CompiledStage,
)


@pytest.fixture
def stage():
    """A stage that doubles a vector of any length."""
    values = ov.op.Parameter(ov.Type.f32, ov.PartialShape([-1]))
    return CompiledStage(ov.Core(), ov.Model([values + values], [values]))


def test_stage_compiles_only_first_frequent_shapes(stage):
    stage(np.ones(99, np.float32))
    for size in range(1, MAX_STATIC_SHAPES + 3):
        for _ in range(STATIC_SHAPE_MIN_CALLS):
            stage(np.ones(size, np.float32))
    assert list(stage.static_requests) == [((size,),) for size in range(1, MAX_STATIC_SHAPES + 1)]


def test_stage_follows_thread_limit_without_pinning(monkeypatch, request):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    compiled_model = request.getfixturevalue("stage")._dynamic_request.get_compiled_model()
    assert compiled_model.get_property("INFERENCE_NUM_THREADS") == 1
    assert not compiled_model.get_property("ENABLE_CPU_PINNING")


@pytest.mark.parametrize(("default", "expected"), [("f16", "f32"), ("bf16", "bf16")])
def test_network_stage_never_uses_float16(default, expected):
    core = Mock(**{"get_property.return_value": getattr(ov.Type, default)})
    CompiledStage(core, None, use_float32=False)
    assert core.compile_model.call_args.args[2]["INFERENCE_PRECISION_HINT"] == expected


def test_stage_uses_static_model_only_for_its_shape(stage):
    for _ in range(STATIC_SHAPE_MIN_CALLS):
        stage(np.ones(2, np.float32))
    request = stage.static_requests[((2,),)].result()
    assert stage(np.float32([3, 4]))[0].tolist() == [6, 8]
    assert stage(np.float32([5]))[0].tolist() == [10]
    assert request.get_output_tensor().data.tolist() == [6, 8]
