import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import keras_ese as ese

COMMAND = str(Path(sys.executable).with_name("keras-ese"))
SETTINGS = ["long_side=64", "strides=[4]", "width=16", "batch_size=4", "steps_per_epoch=20"]
# These trace in a quarter of the time of the default backbone and optimizer.
FAST_ARGUMENTS = ["--set=backbone=darknet_tiny", "--set=optimizer=sgd", "--set=snap_steps=0"]


def start_training(data, output_directory, *arguments):
    overrides = [argument for setting in SETTINGS for argument in ("--set", setting)]
    command = [COMMAND, "train", data, "--out", output_directory, "--json", *overrides, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_logged_steps(run_directory):
    history_path = run_directory / "history.json"
    if not history_path.exists():
        return []
    return [row["step"] for row in json.loads(history_path.read_text())["rows"]]


def test_train_resumes_after_kill_and_saves_on_interrupt(scene_files, tmp_path, wait_until):
    run_directory = tmp_path / "run"

    def wait_for_checkpoint(process, previous_steps):
        def has_new_steps():
            assert process.poll() is None, process.stderr.read()
            return read_logged_steps(run_directory) != previous_steps

        try:
            wait_until(has_new_steps, timeout=300)
        except AssertionError:
            process.kill()
            raise

    killed = start_training(scene_files, run_directory, "--set=steps=100000", *FAST_ARGUMENTS)
    wait_for_checkpoint(killed, [])
    killed.kill()
    killed.communicate()
    initial_steps = read_logged_steps(run_directory)

    without_resume = start_training(scene_files, run_directory)
    assert "is not empty" in without_resume.communicate()[1]
    with_new_width = start_training(scene_files, run_directory, "--resume", "--set", "width=32")
    assert "started with width=16, not 32" in with_new_width.communicate()[1]
    assert without_resume.returncode == with_new_width.returncode == 1

    resumed = start_training(scene_files, run_directory, "--resume")
    wait_for_checkpoint(resumed, initial_steps)
    resumed.send_signal(signal.SIGINT)
    report = json.loads(resumed.communicate()[0])
    assert (resumed.returncode, report["finished"]) == (130, False)
    expected_steps = [*initial_steps, initial_steps[-1] + 20]
    assert read_logged_steps(run_directory)[: len(expected_steps)] == expected_steps
    assert ese.load(run_directory).options.long_side == 64
    filenames = {path.name for path in run_directory.iterdir()}
    assert {"curves.png", "samples.png", "config.yaml"} < filenames


@pytest.mark.parametrize(
    ("step_count", "arguments"),
    [
        pytest.param(3, FAST_ARGUMENTS, id="fast"),
        pytest.param(150, [], id="default", marks=pytest.mark.slow),
    ],
)
def test_train_with_same_seed_produces_identical_models(
    scene_files, tmp_path, step_count, arguments
):
    run_directories = [tmp_path / "first", tmp_path / "second"]
    processes = [
        start_training(scene_files, path, f"--set=steps={step_count}", *arguments)
        for path in run_directories
    ]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert reports[0]["steps"] == step_count
    first_weights, second_weights = (ese.load(path).get_weights() for path in run_directories)
    for first, second in zip(first_weights, second_weights, strict=True):
        np.testing.assert_array_equal(first, second)
    command = [COMMAND, "evaluate", run_directories[0], scene_files, "--json"]
    evaluation = subprocess.run(command, capture_output=True, text=True)
    if not arguments:  # tests/docs/test_manual.py checks this accuracy in the default test run.
        assert json.loads(evaluation.stdout)["mask_ap50"] > 0.5
    assert json.loads(evaluation.stdout)["images"] == 1
    assert json.loads(evaluation.stdout)["excluded_training_images"] == 11
    assert evaluation.stderr == ""
