import os
import sys

import pytest

from keras_ese.pipelines.training_run.config import read_config
from keras_ese.pipelines.training_run.thread_config import get_thread_variables

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="Thread pools are configured only on Linux."
)


@pytest.mark.parametrize(
    ("core_count", "overrides", "environment", "expected_threads"),
    [
        (2, [], {}, "1"),
        (2, ["backbone=yolo_v8_slim"], {}, "1"),
        (8, [], {}, None),
        (2, ["backbone=resnet18"], {}, None),
        (2, ["start_from=other.keras"], {}, None),
        (2, [], {"TF_NUM_INTEROP_THREADS": "1"}, None),
    ],
)
def test_thread_variables_are_set_only_for_default_backbone_on_two_cores(
    monkeypatch, tmp_path, core_count, overrides, environment, expected_threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(core_count)))
    monkeypatch.setattr(os, "environ", environment)
    variables = get_thread_variables(read_config(tmp_path, overrides))
    assert variables.get("TF_NUM_INTRAOP_THREADS") == expected_threads
