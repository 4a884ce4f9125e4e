"""A run directory has one writer, and keeps its trained model."""

import errno
import json
import subprocess
import sys

import pytest

import keras_ese as ese
from keras_ese.errors import ConfigError, DataError, DiskFullError
from keras_ese.pipelines.training_run.api import open_run
from keras_ese.pipelines.training_run.callback import TrainingRunCallback
from keras_ese.pipelines.training_run.run_directory import RunDirectory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("missing_name", ["checkpoint.keras", "history.json", "config.yaml"])
def test_resume_of_incomplete_run_raises_and_changes_nothing(tmp_path, missing_name):
    for name in {"model.keras", "checkpoint.keras", "history.json", "config.yaml"} - {missing_name}:
        (tmp_path / name).write_text(name)
    files = read_files(tmp_path)
    with pytest.raises(ConfigError, match=f"without {missing_name}.*start_from="):
        ese.train("data", tmp_path, resume=True)
    assert read_files(tmp_path) == files


def test_lock_excludes_other_runs_until_its_process_is_killed(tmp_path, monkeypatch):
    script = """
import sys
from keras_ese.pipelines.training_run.api import open_run
with open_run("data", sys.argv[1]):
    input("locked\\n")
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"locked\n"
        for resume in (False, True):
            with pytest.raises(ConfigError, match="Another training run"):
                ese.train("data", tmp_path, resume=resume)
        process.kill()
    with open_run("data", tmp_path):
        with pytest.raises(ConfigError, match="Another training run"):
            ese.train("data", tmp_path)
        tf_config = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
        with open_run("data", tmp_path) as run:
            assert run.role == "follower"


def test_run_with_unreadable_dataset_leaves_no_directory(tmp_path):
    with pytest.raises(DataError):
        ese.train(tmp_path / "missing", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:Data has no positive values")  # The logged loss is 0.
def test_model_saved_just_before_disk_filled_is_not_replaced_by_worse_one(
    scene_files, tmp_path, monkeypatch
):
    def count_step(model, batch):
        model.optimizer.iterations.assign_add(1)
        return {"loss": 0.0}

    def compute_metrics(callback, model):
        return {"val_mask_ap": next(scores), "val_mask_ap50": 1, "min_score": 0.3}

    def write_history_until_model_exists(self, history):
        if self.model_path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write_history(self, history)

    # The scores of step 1, of its model when the run is resumed, and of step 2.
    scores = iter([0.9, 0.9, 0.5])
    write_history = RunDirectory.write_history
    monkeypatch.setattr(ese.Segmenter, "train_step", count_step)
    monkeypatch.setattr(TrainingRunCallback, "_compute_metrics", compute_metrics)
    monkeypatch.setattr("keras_ese.pipelines.training_run.runner._save_plots", lambda *_: None)
    settings = {"backbone": "darknet_tiny", "optimizer": "sgd", "basis": "chebyshev"}
    settings |= {"long_side": 64, "width": 16, "batch_size": 1, "steps": 1}
    directory = RunDirectory(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match=str(directory.path)):
        patch.setattr(RunDirectory, "write_history", write_history_until_model_exists)
        ese.train(scene_files, directory.path, settings=settings)
    model_inode = directory.model_path.stat().st_ino
    report = ese.train(scene_files, directory.path, settings={"steps": 2}, resume=True)
    assert (report["steps"], report["val_mask_ap"]) == (2, 0.9)
    assert directory.model_path.stat().st_ino == model_inode
