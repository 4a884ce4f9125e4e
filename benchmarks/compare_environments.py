"""Compare seconds per training step and per image between two installations of keras-ese.

python benchmarks/compare_environments.py DATA BASELINE_PYTHON [--rounds 9] [--only TASK ...]

The candidate is the interpreter that runs this script. Each installation gets one process per
task, and the two processes alternate, so that drift in the machine's speed affects both.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from environment import describe_machine

import keras_ese as ese

DATASETS = ("nuclei", "carparts")
TASKS = ("train", "keras", "savedmodel", "openvino", "onnx")
STEPS_PER_ROUND = 20
IMAGES_PER_ROUND = 30
# The warm-up covers tracing, and OpenVINO's compilation for frequent image sizes.
WARMUP_ROUNDS = {"train": 2, "openvino": 8}
RESULT_PREFIX = "seconds "


def prepare_training(data_directory: Path) -> Callable[[], float]:
    """Return a function that measures seconds per step, with `train`'s threads on two cores."""
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="2")
    import keras

    keras.utils.set_random_seed(0)
    dataset = ese.Dataset.load(data_directory, "train")[:64]
    model = ese.Segmenter.for_dataset(dataset)
    batches = model.batches(dataset, steps_per_epoch=STEPS_PER_ROUND + 1)

    def measure_step_seconds() -> float:
        end_times: list[float] = []
        timer = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: end_times.append(time.perf_counter())
        )
        model.fit(batches, callbacks=[timer], verbose=0)
        return float(np.diff(end_times).mean())

    return measure_step_seconds


def prepare_inference(data_directory: Path, task: str, export_path: Path) -> Callable[[], float]:
    """Return a function that measures seconds per image of the nuclei preset, from file bytes."""
    model = ese.load("nuclei")
    if task != "keras":
        model = ese.load(model.export(export_path, task))
    samples = ese.Dataset.load(data_directory, "train")[:IMAGES_PER_ROUND]
    images = [sample.path.read_bytes() for sample in samples]

    def measure_image_seconds() -> float:
        start_time = time.perf_counter()
        for image in images:
            model.segment(image)
        return (time.perf_counter() - start_time) / len(images)

    return measure_image_seconds


def run_worker(data_directory: Path, task: str) -> None:
    """Print one measurement for each line on stdin."""
    with TemporaryDirectory() as export_directory:
        if task == "train":
            measure_seconds = prepare_training(data_directory)
        else:
            measure_seconds = prepare_inference(data_directory, task, Path(export_directory))
        for _ in range(WARMUP_ROUNDS.get(task, 1)):
            measure_seconds()
        for _ in sys.stdin:
            print(f"{RESULT_PREFIX}{measure_seconds()}", flush=True)


def request_seconds(worker: subprocess.Popen[str]) -> float:
    """Run one round in `worker` and return its measurement."""
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(RESULT_PREFIX):
            return float(line.removeprefix(RESULT_PREFIX))
    raise RuntimeError(f"The worker exited with status {worker.wait()}: {worker.args}")


def compare_task(
    interpreters: list[str], data_directory: Path, task: str, round_count: int
) -> np.ndarray:
    """Return seconds of shape `(round_count, 2)`, for the baseline and the candidate."""
    seconds = np.zeros((round_count, 2))
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [interpreter, __file__, data_directory, interpreter, "--worker", task],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for interpreter in interpreters
        ]
        for worker in workers:  # Waits until both have finished their warm-up.
            request_seconds(worker)
        for round_index in range(round_count):
            for index in (0, 1) if round_index % 2 else (1, 0):
                seconds[round_index, index] = request_seconds(workers[index])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("baseline_python")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--worker", choices=TASKS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.data, arguments.worker)
        return
    print(describe_machine())
    interpreters = [arguments.baseline_python, sys.executable]
    for task in arguments.only:
        for dataset in DATASETS if task == "train" else DATASETS[:1]:
            seconds = compare_task(interpreters, arguments.data / dataset, task, arguments.rounds)
            baseline_ms, candidate_ms = 1000 * np.median(seconds, axis=0)
            ratios = seconds[:, 1] / seconds[:, 0]
            print(
                f"{task}, {dataset}: {baseline_ms:.1f} ms before, {candidate_ms:.1f} ms after,"
                f" ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
