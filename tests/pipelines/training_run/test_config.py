from pathlib import Path

import pytest

from keras_ese.errors import ConfigError
from keras_ese.pipelines.training_run.config import read_config


def read_config_text(tmp_path, text, *overrides):
    (tmp_path / "run.yaml").write_bytes(text.encode())
    return read_config(tmp_path / "run.yaml", overrides)


def test_read_config_converts_values_to_setting_types(tmp_path):
    text = (
        "\ufeffdata: blätter\r\nmodel: {learning_rate: 1e-3}\r\n"
        "batches:\r\n  flip: no\r\n  flip_pairs: [[no, on], [6, 9]]\r\n"
    )
    config = read_config_text(
        tmp_path, text, "long_side=320", "model.strides=[8, 16]", "basis=chebyshev"
    )
    assert config.data == str(tmp_path / "blätter")
    assert (config.model.learning_rate, config.model.long_side, config.model.strides) == (
        1e-3,
        320,
        (8, 16),
    )
    assert (config.batches.flip, config.batches.flip_pairs) == (False, (("no", "on"), ("6", "9")))
    assert config.codec.basis == "chebyshev"
    assert read_config_text(tmp_path, config.to_yaml()) == config


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("data: x\nminuts: 3", [], r"run\.yaml: .*Did you mean 'minutes'"),
        ("data: x\nmodel: {backbon: y}", [], "Did you mean 'backbone'"),
        ("data: x", ["crop=64"], "Did you mean 'crop_size'"),
        ("data: x", ["batch_size=0"], "batch_size is 0"),
        ("data: x", ["steps"], "key=value"),
        ("minutes: 3", [], "data: Field required"),
        ("data: [x", [], r"run\.yaml is not valid YAML"),
        ("", [], "needs `data`"),
        ("data: $KERAS_ESE_DATA/nuclei", [], "KERAS_ESE_DATA, which is not set"),
    ],
)
def test_read_config_invalid_input_raises_descriptive_error(
    tmp_path, monkeypatch, text, overrides, message
):
    monkeypatch.delenv("KERAS_ESE_DATA", raising=False)
    with pytest.raises(ConfigError, match=message):
        read_config_text(tmp_path, text, *overrides)


def test_read_config_treats_yolo_yaml_as_dataset(tmp_path):
    assert read_config_text(tmp_path, "train: images\nnames: [a]").data == str(
        tmp_path / "run.yaml"
    )


def test_read_config_accepts_every_committed_config(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_ESE_DATA", str(tmp_path))
    paths = list((Path(__file__).parents[3] / "configs").rglob("*.yaml"))
    assert paths
    assert all(read_config(path).data.startswith(str(tmp_path)) for path in paths)


def test_read_config_repeated_override_uses_last_value(tmp_path):
    config = read_config(tmp_path, ["width=16", "model.width=32", "width=64"])
    assert config.model.width == 64


def test_read_config_mapping_overrides_equal_string_overrides(tmp_path):
    settings = {"model.strides": (8, 16), "flip": False, "start_from": Path("base.keras")}
    assignments = ["model.strides=[8, 16]", "flip=no", "start_from=base.keras"]
    assert read_config(tmp_path, settings) == read_config(tmp_path, assignments)
