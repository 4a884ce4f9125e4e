"""Time start-up, tiling, and each command and call on a typical input and one ten times as large.

python benchmarks/commands.py DATA
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat

import cv2
import numpy as np
import tifffile
from environment import describe_machine
from speed.inputs import make_mosaic

import keras_ese as ese
from keras_ese.imaging.video import write_video
from keras_ese.inference import tiling

COMMAND = Path(sys.executable).with_name("keras-ese")
SEGMENT_PROGRAM = (
    "import sys, keras_ese as ese; print(len(ese.load(sys.argv[1]).segment(sys.argv[2])))"
)
# A child's peak memory includes its parent's before exec, so a small process launches it.
MEASURE_PROGRAM = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
seconds = time.perf_counter() - start_time
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


def time_process(title: str, *command: object, repeats: int = 1) -> None:
    measure = [sys.executable, "-c", MEASURE_PROGRAM, *map(str, command)]
    runs = [subprocess.check_output(measure).split() for _ in range(repeats)]
    seconds, megabytes = np.median(np.array(runs, float), axis=0)
    print(f"{title}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)


def time_call(title: str, function, *arguments):
    start_time = perf_counter()
    result = function(*arguments)
    print(f"{title}: {perf_counter() - start_time:.3f} s", flush=True)
    return result


def link_test_images(data_directory: Path, directory: Path, copy_count: int) -> Path:
    """Link the 50 test images of nuclei into `directory`, `copy_count` times each."""
    for kind in ("images", "masks"):
        (directory / kind).mkdir(parents=True)
        for file in (data_directory / "nuclei" / "test" / kind).iterdir():
            for copy_index in range(copy_count):
                (directory / kind / f"{copy_index}-{file.name}").symlink_to(file)
    return directory


def benchmark_dataset_sizes(data_directory: Path, model) -> None:
    for copy_count in (1, 10):
        directory, label = (
            link_test_images(data_directory, Path(f"set{copy_count}"), copy_count),
            f"{50 * copy_count} images",
        )
        time_process(f"check, {label}", COMMAND, "check", directory)
        time_process(f"evaluate, {label}", COMMAND, "evaluate", "openvino", directory)
        time_process(
            f"predict, {label}",
            COMMAND,
            "predict",
            "openvino",
            directory,
            "--out",
            f"out{copy_count}",
        )
        time_process(
            f"index add, {label}",
            COMMAND,
            "index",
            "add",
            f"{copy_count}.index",
            directory,
            "--model",
            "openvino",
        )
        dataset = time_call(f"Dataset.load, {label}", ese.Dataset.load, directory)
        codec = time_call(f"Codec.fit, {label}", ese.Codec.fit, dataset)
        frame = make_mosaic(data_directory, 512, 100, 0)[0][..., None].repeat(3, axis=2)
        write_video(
            Path(f"{copy_count}.mp4"), (np.roll(frame, n, 1) for n in range(50 * copy_count)), 25
        )
        time_process(
            f"predict, {50 * copy_count} frames",
            COMMAND,
            "predict",
            "openvino",
            f"{copy_count}.mp4",
            "--out",
            "video",
        )
        instances = model.segment(
            make_mosaic(data_directory, int(512 * copy_count**0.5), 100 * copy_count, 0)[0]
        )
        for name in ("masks", "plot", "measure", "label_image"):
            time_call(f"Instances.{name}, {len(instances)} objects", getattr(instances, name))
    outlines = dataset.outlines()
    for timed_codec in (codec, ese.Codec.fit(dataset[:50], "chebyshev", 20, num_points=360)):
        time_call(f"{timed_codec}.encode, {len(outlines):,} shapes", timed_codec.encode, outlines)


def benchmark_large_photos() -> None:
    """Time arrays, because decoding such a file would take longer than segmenting it."""
    scenes = ese.draw_scenes(8, size=640)
    model = ese.Segmenter.for_dataset(scenes, long_side=640, pretrained=False)
    model.fit(model.batches(scenes, batch_size=1, steps_per_epoch=1), verbose=0)  # For `export`.
    for format in ("openvino", "onnx", "savedmodel"):
        predictor = ese.load(model.export(f"photos-{format}", format))
        for size in ((640, 480), (4000, 3000)):
            photo = cv2.resize(scenes[0].image(), size)
            seconds = np.median(repeat(partial(predictor.segment, photo), number=1, repeat=21))
            print(f"segment, {format}, {size}: {1000 * seconds:.1f} ms", flush=True)


def benchmark_tiling(data_directory: Path, model) -> None:
    for side in (2500, 5000, 10_000):
        tifffile.imwrite("huge.tif", make_mosaic(data_directory, side, side**2 // 2000, 0)[0])
        time_process(
            f"{side:,} x {side:,} pixels",
            sys.executable,
            "-c",
            SEGMENT_PROGRAM,
            "openvino",
            "huge.tif",
        )
    image, label_image = make_mosaic(data_directory, 2560, 2500, 1)
    dataset = ese.Dataset.from_arrays([image], [label_image])
    tiled_ap = ese.evaluate(model, dataset)["mask_ap"]
    tiling.MAX_UNTILED_PIXELS = image.size
    untiled_ap = ese.evaluate(model, dataset)["mask_ap"]
    print(f"AP at 2,560 pixels: tiled {tiled_ap:.4f}, untiled {untiled_ap:.4f}")


if __name__ == "__main__":
    data_directory, model = Path(sys.argv[1]).resolve(), ese.load("nuclei")
    print(describe_machine())
    with TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        for format in ("savedmodel", "openvino", "onnx"):
            time_process(
                f"export, {format}", COMMAND, "export", "nuclei", format, "--format", format
            )
        image = next((data_directory / "nuclei" / "test" / "images").iterdir())
        time_process("--help", COMMAND, "--help", repeats=5)
        for name in ("openvino", "onnx", "savedmodel", "nuclei"):
            time_process(
                f"first result, {name}",
                sys.executable,
                "-c",
                SEGMENT_PROGRAM,
                name,
                image,
                repeats=3,
            )
        benchmark_dataset_sizes(data_directory, model)
        time_process("index search", COMMAND, "index", "search", "10.index", 7, repeats=5)
        benchmark_large_photos()
        benchmark_tiling(data_directory, model)
