from concurrent.futures import ThreadPoolExecutor

import pytest

import keras_ese as ese
from keras_ese.errors import ConfigError
from keras_ese.pipelines.training_run.api import train


def test_train_off_main_thread_saves_model_and_reports_progress(scene_files, tmp_path):
    settings = {"long_side": 64, "strides": [4], "width": 16, "steps_per_epoch": 2, "steps": 2}
    updates = []
    with ThreadPoolExecutor(1) as executor:
        report = executor.submit(
            train,
            str(scene_files),
            str(tmp_path / "run"),
            settings=settings,
            on_progress=lambda progress, row: updates.append((progress, row["step"])),
        ).result()
    assert (report["finished"], report["steps"]) == (True, 2)
    assert report["validated_on"] == "held-out images"
    assert updates == [(1, 2)]
    assert ese.load(report["model"]).options.long_side == 64


def test_train_non_empty_output_directory_raises(scene_files):
    with pytest.raises(ConfigError, match="is not empty"):
        train(scene_files, scene_files)


def test_train_misspelled_setting_raises_with_suggestion(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'long_side'"):
        train(tmp_path, tmp_path / "run", settings={"longside": 64})
