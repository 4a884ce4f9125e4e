"""The telemetry and thread settings of ONNX Runtime."""

import os
import subprocess
import sys

import onnx.parser

from keras_ese.runtimes.onnx import MODEL_FILENAME, load_onnx


def test_importing_package_disables_telemetry_before_any_runtime_is_imported():
    script = """
import os, sys, keras_ese
print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["HF_HUB_DISABLE_TELEMETRY"])
print({"onnxruntime", "huggingface_hub"} & sys.modules.keys())
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "1 1\nset()\n"


def test_session_follows_thread_limit(tmp_path, monkeypatch):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> copy (float x) => (float y) { y = Identity(x) }'
    )
    onnx.save(model, tmp_path / MODEL_FILENAME)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert load_onnx(tmp_path, None)._session.get_session_options().intra_op_num_threads == 3
