"""Compare two workers with one, and Beam with one process. Everything runs on this machine.

python benchmarks/distributed.py DATA [training] [beam]
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from commands import COMMAND, link_test_images
from environment import describe_machine

import keras_ese as ese
from retrieval import ShapeIndex


def benchmark_training(data_directory: Path) -> None:
    """Train for the same number of steps, each on a global batch of 8."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]}
    for listener in sockets:
        listener.close()
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
    for name, configs in (("one", [{}]), ("two", tasks)):
        command = [COMMAND, "train", data_directory / "nuclei", "--out", name, "--set", "steps=800"]
        workers = [
            subprocess.Popen(command, env=os.environ | {"TF_CONFIG": json.dumps(config)})
            for config in configs
        ]
        assert [worker.wait() for worker in workers] == [0] * len(workers)
        scores = ese.evaluate(ese.load(name), ese.Dataset.load(data_directory / "nuclei", "test"))
        print(f"{name}: test mask AP {100 * scores['mask_ap']:.1f}", flush=True)


def benchmark_beam(data_directory: Path) -> None:
    images, cores = (
        link_test_images(data_directory, Path("set"), 40) / "images",
        sorted(os.sched_getaffinity(0)),
    )
    model = ese.load("nuclei").export("model")

    def time_command(cores: list[int], *arguments: object) -> float:
        start_time = perf_counter()
        pinned = ["taskset", "-c", ",".join(map(str, cores)), COMMAND, *map(str, arguments)]
        subprocess.run(pinned, check=True, stdout=subprocess.DEVNULL)
        return perf_counter() - start_time

    single_seconds = time_command(cores[:1], "index", "add", "one.index", images, "--model", model)
    flags = [f"--direct_num_workers={len(cores)}", "--direct_running_mode=multi_processing"]
    bulk_seconds = time_command(cores, "bulk", model, images, "--out", "shards", *flags)
    add_seconds = time_command(cores[:1], "index", "add", "bulk.index", "shards")
    print(
        f"2,000 images: one process on one core {single_seconds:.1f} s; "
        f"Beam on {len(cores)} {bulk_seconds:.1f} s"
    )
    print(f"index add of the shards, on one core: {add_seconds:.1f} s")
    efficiency = single_seconds / (len(cores) * bulk_seconds + add_seconds)
    print(f"Beam's throughput per core: {efficiency:.0%}")

    def read_index(path: str) -> tuple[list[str], np.ndarray]:
        with ShapeIndex(path) as index:
            shapes = sorted(index.shapes(), key=lambda shape: (shape.source, shape.id))
            return [shape.source for shape in shapes], np.array([shape.polygon for shape in shapes])

    (sources, outlines), (bulk_sources, bulk_outlines) = (
        read_index("one.index"),
        read_index("bulk.index"),
    )
    assert sources == bulk_sources
    size = sum(path.stat().st_size for path in Path("shards").iterdir()) / len(sources)
    print(
        f"{len(sources):,} shapes in both, apart by {np.abs(outlines - bulk_outlines).max():.1g} px"
    )
    print(f"Shards: {size:.0f} bytes a shape")


if __name__ == "__main__":
    data_directory = Path(sys.argv[1]).resolve()
    print(describe_machine())
    with TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        for name, benchmark in {"training": benchmark_training, "beam": benchmark_beam}.items():
            if name in sys.argv[2:] or not sys.argv[2:]:
                benchmark(data_directory)
