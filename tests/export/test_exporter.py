"""Version numbering, atomicity and destination checks of `export_model`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import tensorflow as tf

import keras_ese as ese
from keras_ese.errors import ConfigError, DiskFullError, ModelError
from keras_ese.export.exporter import export_model
from keras_ese.inference.model_info import ModelInfo
from keras_ese.runtimes.manifest import MANIFEST_FILENAME, list_versions

MODEL_INFO = ModelInfo(("a",), (1,), ese.Codec(np.zeros((8, 2)), np.zeros((1, 8, 2))))


@pytest.fixture(autouse=True)
def mock_writer(monkeypatch):
    writer = Mock()
    monkeypatch.setattr("keras_ese.export.saved_model.write_saved_model", writer)
    return writer


def test_export_uses_next_number_and_default_permissions(tmp_path):
    for name in ("009", "2", "notes"):
        (tmp_path / name).mkdir()
    version_directory = export_model(None, MODEL_INFO, tmp_path)
    assert version_directory == tmp_path / "10"
    assert version_directory.stat().st_mode == (tmp_path / "2").stat().st_mode


def test_interrupted_export_leaves_no_version(mock_writer, tmp_path):
    def write_partially(inference_function, info, output_directory):
        (output_directory / "partial").touch()
        assert not list_versions(tmp_path)  # SIGKILL would leave this state.
        raise KeyboardInterrupt

    mock_writer.side_effect = write_partially
    with pytest.raises(KeyboardInterrupt):
        export_model(None, MODEL_INFO, tmp_path)
    assert not os.listdir(tmp_path)


def test_export_on_full_disk_names_directory_and_keeps_earlier_versions(mock_writer, tmp_path):
    def write_partially(inference_function, info, output_directory):
        (output_directory / "saved_model.pb").touch()
        raise tf.errors.ResourceExhaustedError(None, None, "variables; No space left on device")

    export_model(None, MODEL_INFO, tmp_path)
    mock_writer.side_effect = write_partially
    with pytest.raises(DiskFullError, match=f"Cannot write {tmp_path}: No space"):
        export_model(None, MODEL_INFO, tmp_path)
    assert os.listdir(tmp_path) == ["1"]


def test_concurrent_exports_get_distinct_versions(mock_writer, tmp_path, monkeypatch):
    barrier = threading.Barrier(4)
    original_rename = os.rename

    def rename_after_barrier(source, target):
        if os.path.basename(target) == "1":
            barrier.wait(60)
        original_rename(source, target)

    def write_name(name, info, output_directory):
        (output_directory / "name").write_text(name)

    monkeypatch.setattr(os, "rename", rename_after_barrier)
    mock_writer.side_effect = write_name
    with ThreadPoolExecutor(4) as executor:
        paths = list(executor.map(lambda name: export_model(name, MODEL_INFO, tmp_path), "abcd"))
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3", "4"]
    assert [(path / "name").read_text() for path in paths] == list("abcd")


@pytest.mark.parametrize(
    ("destination", "format", "error_type", "message"),
    [
        ("1", "savedmodel", ModelError, "folder above"),
        (f"1/{MANIFEST_FILENAME}", "savedmodel", ModelError, "is a file"),
        (".", "onnx", ModelError, "holds savedmodel"),
        (".", "saved_model", ConfigError, "Did you mean 'savedmodel'"),
    ],
)
def test_export_rejects_invalid_destination_or_format(
    tmp_path, destination, format, error_type, message
):
    export_model(None, MODEL_INFO, tmp_path)
    with pytest.raises(error_type, match=message):
        export_model(None, MODEL_INFO, tmp_path / destination, format)
    assert os.listdir(tmp_path) == ["1"]
