"""Run each timed model in its own process, so that all stay loaded between alternating rounds."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

# Maps an encoded image and an object count to a call that detects them and returns their count.
Prepare = Callable[[bytes, int], Callable[[], int]]
READY_MESSAGE = "worker ready"


def run_worker(load_model: Callable[..., Prepare]) -> None:
    """In the worker process, time each job that arrives on stdin."""
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Keeps the libraries' output out of the responses.
    prepare_call, calls = load_model(*sys.argv[1:]), {}
    print(READY_MESSAGE, file=responses, flush=True)
    for line in sys.stdin:
        rows = []
        for file, count in json.loads(line):
            if (file, count) not in calls:
                calls[file, count] = prepare_call(Path(file).read_bytes(), count)
                calls[file, count]()
            start_time = perf_counter()
            object_count = calls[file, count]()
            rows.append((1000 * (perf_counter() - start_time), object_count))
        print(json.dumps(rows), file=responses, flush=True)


class Worker:
    def __init__(self, python: Path | str, script: str, *arguments: object, log: Path) -> None:
        self._log = log
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name(script), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log.open("a"),
            cwd=log.parent,
            text=True,
        )
        while self._read_line() != READY_MESSAGE:  # Libraries print as they are imported.
            pass

    def time_jobs(self, jobs: list[tuple[Path, int]]) -> np.ndarray:
        """Return the mean milliseconds and the mean count of objects."""
        print(json.dumps(jobs, default=str), file=self._process.stdin, flush=True)
        return np.mean(json.loads(self._read_line()), axis=0)

    def _read_line(self) -> str:
        if not (response := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args} stopped; see {self._log}.")
        return response.strip()

    def close(self) -> None:
        self._process.communicate()


class Timing(NamedTuple):
    rounds: np.ndarray
    objects: float

    @property
    def median(self) -> float:
        return float(np.median(self.rounds))


def run_rounds(
    entries: dict[str, tuple[Worker, list[tuple[Path, int]]]], rounds: int
) -> dict[str, Timing]:
    """Run every entry's jobs once in each round, after one warm-up round that is not counted."""
    results = np.array(
        [[worker.time_jobs(jobs) for worker, jobs in entries.values()] for _ in range(rounds + 1)]
    )
    return {
        name: Timing(results[1:, column, 0], results[-1, column, 1])
        for column, name in enumerate(entries)
    }
