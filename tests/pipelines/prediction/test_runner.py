import json
import logging

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import keras_ese
from keras_ese.cli import app
from keras_ese.errors import ConfigError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.pipelines.prediction import runner
from keras_ese.shapes.codec import Codec

SQUARE = np.float32([[2, 2], [12, 2], [12, 12], [2, 12]])


class SquarePredictor(Predictor):
    """A model that detects the same square in every image."""

    def __init__(self):
        self.info = ModelInfo(("square",), (1,), Codec.fit([SQUARE], num_coefficients=8))

    def run(self, pixels, min_score, levels):
        centers, scales, coefficients = self.info.codec.encode([SQUARE])
        return {
            "polygons": SQUARE[None],
            "boxes": np.float32([[2, 2, 12, 12]]),
            "scores": np.float32([0.9]),
            "labels": np.int32([0]),
            "centers": centers,
            "scales": scales,
            "coefficients": coefficients,
        }


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """A file that loads as a `SquarePredictor`, in the function and in the command."""
    monkeypatch.setattr(runner, "load", lambda name: SquarePredictor())
    monkeypatch.setitem(vars(keras_ese), "load", lambda name: SquarePredictor())
    path = tmp_path / "model.keras"
    path.touch()
    return path


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (20, 20)).save(path)
    return path


def test_predict_returns_report_and_logs_failures_without_printing(
    model_path, image_path, tmp_path, monkeypatch, caplog, capsys
):
    # A command in an earlier test may have redirected the package's logger to stderr.
    monkeypatch.setattr(logging.getLogger("keras_ese"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("keras_ese"), "propagate", True)
    corrupt_path = tmp_path / "b.png"
    corrupt_path.write_text("not an image")
    tracked_paths = []

    def track_paths(paths):
        tracked_paths.extend(paths)
        return paths

    inputs = [image_path, str(corrupt_path)]
    report = runner.predict(
        model_path, inputs, str(tmp_path / "out"), formats="csv", progress=track_paths
    )
    assert list(report.pop("failed")) == [str(corrupt_path)]
    assert report == {
        "images": 1,
        "already_done": 0,
        "instances": 1,
        "outputs": {"csv": str(tmp_path / "out/measurements.csv")},
        "not_replaced": [],
    }
    assert len((tmp_path / "out/measurements.csv").read_text().splitlines()) == 2
    assert tracked_paths == [image_path, corrupt_path]
    assert str(corrupt_path) in caplog.text
    assert capsys.readouterr() == ("", "")


def test_predict_output_directory_is_resumed_by_command(model_path, image_path, tmp_path):
    output_directory = tmp_path / "out"
    report = runner.predict(model_path, image_path, output_directory, pixel_size=2, channels=(0,))
    arguments = [model_path, image_path, "--out", output_directory, "--pixel-size=2", "--channel=0"]
    result = CliRunner().invoke(app, ["predict", *map(str, arguments), "--json"])
    assert json.loads(result.stdout) == report | {"already_done": 1}


@pytest.mark.parametrize(("name", "value"), [("inputs", []), ("formats", []), ("min_score", 2)])
def test_predict_rejects_invalid_argument_before_loading_model(image_path, tmp_path, name, value):
    arguments = {"inputs": image_path, "output_directory": tmp_path / "out", name: value}
    with pytest.raises(ConfigError, match=name):
        runner.predict("missing-model", **arguments)
