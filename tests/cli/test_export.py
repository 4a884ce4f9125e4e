"""The `keras-ese export` command."""

import json
from unittest.mock import Mock

from typer.testing import CliRunner

from keras_ese.cli import app
from keras_ese.runtimes.manifest import MANIFEST_FILENAME


def test_export_command_writes_and_reports_version(trained_model, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_ese.export.saved_model.write_saved_model", Mock())
    trained_model.save(tmp_path / "model.keras")
    arguments = ["export", str(tmp_path / "model.keras"), str(tmp_path / "out"), "--json"]
    result = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert (result["version"], result["path"]) == (1, str(tmp_path / "out" / "1"))
    assert (tmp_path / "out" / "1" / MANIFEST_FILENAME).is_file()


def test_export_command_rejects_export_as_model(stub_export_directory, tmp_path):
    result = CliRunner().invoke(app, ["export", str(stub_export_directory), str(tmp_path / "out")])
    assert "is an export already" in str(result.exception)
