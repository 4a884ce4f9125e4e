"""Compare end-to-end speed with Ultralytics and StarDist.

    python benchmarks/speed DATA [--rounds 7] [--work DIRECTORY] [--only photos crowds ...]

The first run installs the peers in `.venv-peers`. Run nothing else on the machine meanwhile.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import inputs
import numpy as np
from worker import Timing, Worker, run_rounds

sys.path.append(str(Path(__file__).parents[1]))
from environment import CORE_COUNT, describe_machine, install_peers

PEERS = ("yolo26n-seg", "yolo11n-seg")
# Each runtime with a PyTorch thread count. PyTorch assembles the masks under every runtime, and
# its threads can either speed that up or contend with the runtime's own.
PEER_RUNTIMES = (("torch", CORE_COUNT), *product(("onnx", "openvino"), sorted({1, CORE_COUNT})))


class Benchmark:
    def __init__(self, data_directory: Path, work_directory: Path, rounds: int) -> None:
        self.data_directory, self.work_directory = data_directory, work_directory
        self.rounds, self.stack = rounds, ExitStack()

    def start_own_worker(self, model: str, format: str) -> Worker:
        return self._start_worker(
            sys.executable, "time_ours.py", self.work_directory / model / format
        )

    def start_peer_worker(self, script: str, *arguments: object) -> Worker:
        return self._start_worker(install_peers(), script, *arguments)

    def _start_worker(self, python: Path | str, *command: object) -> Worker:
        worker = Worker(python, *command, log=self.work_directory / "workers.log")
        return self.stack.enter_context(closing(worker))

    def time_entries(self, title: str, entries: dict) -> dict[str, Timing]:
        with self.stack:
            timings = run_rounds(entries, self.rounds)
        print(f"\n| {title} | ms | range | objects |\n|---|---|---|---|")
        for name, timing in timings.items():
            time_range = f"{timing.rounds.min():.1f} to {timing.rounds.max():.1f}"
            print(
                f"| {name} | {timing.median:.1f} | {time_range} | {timing.objects:.0f} |",
                flush=True,
            )
        return timings

    def compare_with_ultralytics(
        self, title: str, model: str, class_count: int, files: list[Path], count: int
    ) -> dict[str, Timing]:
        jobs = [(file, count) for file in files]
        entries = {
            f"keras-ese {runtime}": (self.start_own_worker(model, runtime), jobs)
            for runtime in inputs.FORMATS
        }
        for name in PEERS:
            for runtime, threads in PEER_RUNTIMES:
                worker = self.start_peer_worker(
                    "time_ultralytics.py", threads, name, class_count, runtime, files[0]
                )
                label = f"{name} {runtime}, threads {threads}"
                entries[f"{label}, masks"] = worker, jobs
                if runtime == "openvino":
                    entries[f"{label}, polygons"] = worker, [(file, -count) for file in files]
        return self.time_entries(title, entries)


def select_fastest(timings: dict[str, Timing], prefix: str) -> Timing:
    return min(
        (timing for name, timing in timings.items() if name.startswith(prefix)), key=_get_median
    )


def _get_median(timing: Timing) -> float:
    return timing.median


def format_ratio(title: str, numerator: Timing, denominator: Timing, target: str) -> str:
    """Format the median and the range of the ratios within each round."""
    low, median, high = np.percentile(numerator.rounds / denominator.rounds, [0, 50, 100])
    return f"| {title} | {median:.2f}x | {low:.2f} to {high:.2f} | {target} |"


def compare_photos(benchmark: Benchmark) -> list[str]:
    files = inputs.select_photos(benchmark.data_directory, 10)
    timings = benchmark.compare_with_ultralytics("COCO photos, 640 x 480", "photos", 80, files, 10)
    return [
        format_ratio(
            f"Photos, {label}, against {peer_name}",
            select_fastest(timings, peer_name),
            select_fastest(timings, own_prefix),
            target,
        )
        for label, own_prefix, target in (
            ("fastest runtime", "keras-ese", "2x"),
            ("SavedModel", "keras-ese savedmodel", "1.5x"),
        )
        for peer_name in PEERS
    ]


def compare_crowded_images(benchmark: Benchmark) -> list[str]:
    files = inputs.write_mosaics(benchmark.data_directory, benchmark.work_directory, 640, 300, 2)
    timings = benchmark.compare_with_ultralytics("Nuclei, 640 x 640", "nuclei", 1, files, 300)
    own_timing = select_fastest(timings, "keras-ese")
    return [
        format_ratio(
            f"300 nuclei, against {peer_name}",
            select_fastest(timings, peer_name),
            own_timing,
            "10x",
        )
        for peer_name in PEERS
    ]


def compare_stardist(benchmark: Benchmark) -> list[str]:
    jobs = [
        (file, 0)
        for file in inputs.write_mosaics(
            benchmark.data_directory, benchmark.work_directory, 512, 150, 4
        )
    ]
    entries = {
        f"keras-ese {runtime}": (benchmark.start_own_worker("nuclei", runtime), jobs)
        for runtime in inputs.FORMATS
    }
    entries["StarDist"] = (
        benchmark.start_peer_worker("time_stardist.py", benchmark.work_directory),
        jobs,
    )
    timings = benchmark.time_entries("Nuclei, 512 x 512", entries)
    return [
        format_ratio(
            "Nuclei, against StarDist", timings["StarDist"], select_fastest(timings, "keras"), "10x"
        )
    ]


def compare_outlines_with_boxes(benchmark: Benchmark) -> list[str]:
    jobs = [(file, 10) for file in inputs.select_photos(benchmark.data_directory, 20)]
    entries = {
        f"{model} {runtime}": (benchmark.start_own_worker(model, runtime), jobs)
        for model in ("photos", "boxes")
        for runtime in inputs.FORMATS
    }
    timings = benchmark.time_entries("Outlines and boxes", entries)
    timing_pair = select_fastest(timings, "photos"), select_fastest(timings, "boxes")
    return [format_ratio("Time for outlines over boxes alone", *timing_pair, "1.10x at most")]


def compare_object_counts(benchmark: Benchmark) -> list[str]:
    rows = []
    for side, count, runtime, target in ((640, 300, "savedmodel", 1.25), (1024, 1000, "", 1.15)):
        files = inputs.write_mosaics(
            benchmark.data_directory, benchmark.work_directory, side, count, 6
        )
        workers = {
            runtime_name: benchmark.start_own_worker("nuclei", runtime_name)
            for runtime_name in inputs.FORMATS
            if runtime in runtime_name
        }
        entries = {
            f"{object_count} {name}": (worker, [(file, object_count) for file in files])
            for name, worker in workers.items()
            for object_count in (1, count)
        }
        timings = benchmark.time_entries(f"Objects, {side} x {side}", entries)
        title = f"Time for {count:,} objects over one, {runtime or 'fastest runtime'}"
        timing_pair = select_fastest(timings, f"{count} "), select_fastest(timings, "1 ")
        rows.append(format_ratio(title, *timing_pair, f"{target}x at most"))
    return rows


if __name__ == "__main__":
    comparisons = {
        "photos": compare_photos,
        "crowds": compare_crowded_images,
        "stardist": compare_stardist,
        "outlines": compare_outlines_with_boxes,
        "objects": compare_object_counts,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", type=Path, help="keeps the exports for another run")
    parser.add_argument("--only", nargs="+", choices=comparisons, default=list(comparisons))
    arguments = parser.parse_args()
    work_directory = (arguments.work or Path(mkdtemp())).resolve()
    benchmark = Benchmark(arguments.data.resolve(), work_directory, arguments.rounds)
    inputs.export_models(benchmark.data_directory, work_directory)
    rows = [row for name in arguments.only for row in comparisons[name](benchmark)]
    print(
        f"\n{describe_machine()}\n\n| Work | Ratio | Range | Target |\n|---|---|---|---|",
        *rows,
        sep="\n",
    )
