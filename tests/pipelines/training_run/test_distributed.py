import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import keras_ese as ese

pytestmark = pytest.mark.distributed

COMMAND = str(Path(sys.executable).with_name("keras-ese"))
SETTINGS = [
    "long_side=64",
    "strides=[4]",
    "width=16",
    "backbone=darknet_slim",
    "steps_per_epoch=20",
    "steps=200",
]


@contextmanager
def start_two_workers(*command):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    processes = []
    try:
        for index in range(2):
            tf_config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = os.environ | {"TF_CONFIG": json.dumps(tf_config)}
            processes.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_two_workers_continue_run_and_only_chief_reports(scene_files, tmp_path):
    run_directory = tmp_path / "run"
    # SGD and a shallow backbone are the fastest to trace.
    settings = {"backbone": "darknet_tiny", "optimizer": "sgd", "snap_steps": 0, "long_side": 64}
    settings |= {"strides": [4], "width": 16, "batch_size": 2, "steps_per_epoch": 2, "steps": 2}
    ese.train(scene_files, run_directory, settings=settings)
    history_path = run_directory / "history.json"
    initial_rows = json.loads(history_path.read_text())["rows"]
    initial_kernel = ese.load(run_directory / "checkpoint.keras").trainable_weights[0].numpy()

    command = [COMMAND, "train", scene_files, "--out", run_directory, "--json", "--resume"]
    with start_two_workers(*command, "--set=steps=6") as (chief, follower):
        report = json.loads(chief.communicate(timeout=300)[0])
        assert (follower.communicate(timeout=60)[0], follower.returncode) == ("", 0)
    rows = json.loads(history_path.read_text())["rows"]
    assert rows[:1] == initial_rows
    assert [row["step"] for row in rows] == [2, 4, 6]
    checkpoint = ese.load(run_directory / "checkpoint.keras")
    assert report["steps"] == int(checkpoint.optimizer.iterations) == 6
    # The workers updated the stored weights, and did not start from new ones.
    update = checkpoint.trainable_weights[0].numpy() - initial_kernel
    assert 0 < np.linalg.norm(update) < 0.1 * np.linalg.norm(initial_kernel)


@pytest.mark.slow
def test_two_workers_resume_after_one_is_killed(scene_files, tmp_path, wait_until):
    run_directory = tmp_path / "run"
    history_path = run_directory / "history.json"
    overrides = [f"--set={setting}" for setting in SETTINGS]
    command = [COMMAND, "train", scene_files, "--out", run_directory, "--json", *overrides]
    with start_two_workers(*command) as (chief, follower):

        def has_history():
            assert chief.poll() is None and follower.poll() is None
            return history_path.exists()

        wait_until(has_history, timeout=300)
        follower.kill()
    initial_rows = json.loads(history_path.read_text())["rows"]
    assert initial_rows[-1]["step"] < 200

    with start_two_workers(*command, "--resume") as (chief, follower):
        report = json.loads(chief.communicate(timeout=300)[0])
        assert (follower.communicate(timeout=60)[0], follower.returncode) == ("", 0)
    rows = json.loads(history_path.read_text())["rows"]
    assert rows[: len(initial_rows)] == initial_rows
    assert [row["step"] for row in rows] == list(range(20, 201, 20))
    checkpoint = ese.load(run_directory / "checkpoint.keras")
    assert report["steps"] == int(checkpoint.optimizer.iterations) == 200
    assert ese.evaluate(ese.load(run_directory), ese.Dataset.load(scene_files))["mask_ap50"] > 0.5
