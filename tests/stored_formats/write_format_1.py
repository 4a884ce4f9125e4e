"""Write `format_1.tar.xz`: a file of every stored format, with the results that it gave.

This script records how the archive was made. It runs only in an environment that has commit
4cf83d5 installed, and the archive must never be regenerated with a later release.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import keras_ese as ese
from keras_ese.models import backbones
from retrieval import ShapeIndex

ARCHIVE_PATH = Path(__file__).resolve().with_name("format_1.tar.xz")
WORKING_DIRECTORY = Path("/tmp/keras-ese-format-1")
COLUMN_NAMES = ("polygons", "boxes", "scores", "labels", "centers", "scales", "coefficients")
MIN_SCORE = 0.15


def train_model(detector, step_count):
    keras.utils.set_random_seed(0)
    dataset = ese.draw_scenes(60, size=96)
    strides = (4,) if detector == "peaks" else (8, 16)
    model = ese.Segmenter.for_dataset(
        dataset, detector=detector, long_side=96, strides=strides, width=16, head_depth=1
    )
    model.fit(model.batches(dataset, crop_size=96, steps_per_epoch=step_count), verbose=0)
    return model


def segment_images(model_path):
    results = ese.load(model_path).segment(sorted(Path("images").iterdir()), MIN_SCORE)
    return [{name: getattr(row, name).tolist() for name in COLUMN_NAMES} for row in results]


def run_command(command):
    subprocess.run([Path(sys.executable).with_name("keras-ese"), *command.split()], check=True)


def describe_index(path):
    with ShapeIndex(path) as index:
        shapes = index.shapes()
        matches = index.search(shapes[0].polygon, k=5)
        return {
            "shapes": [shape.to_json() | {"polygon": shape.polygon.tolist()} for shape in shapes],
            "matches": {match.id: match.distance for match in matches},
        }


def main():
    shutil.rmtree(WORKING_DIRECTORY, ignore_errors=True)
    (WORKING_DIRECTORY / "images").mkdir(parents=True)
    os.chdir(WORKING_DIRECTORY)
    for index, sample in enumerate(ese.draw_scenes(3, size=96, seed=1)):
        Image.fromarray(sample.image()).save(f"images/{index}.png")
        os.utime(f"images/{index}.png", (1e9, 1e9))

    # A model file holds its own architecture, so a narrow backbone only makes the files smaller.
    backbones.YOLO_SIZES["yolo_v8_slim"] = ((16, 16, 24, 24), (1, 1, 1, 1))
    model = train_model("peaks", 600)
    model.save("peaks.keras")
    model_paths = ["peaks.keras", "savedmodel", "openvino", "onnx"]
    for export_format in model_paths[1:]:
        model.export(export_format, export_format)
    expected = {
        "optimizer_sums": [float(np.abs(v.numpy()).sum()) for v in model.optimizer.variables]
    }
    for detector in ("yolo", "retinanet", "faster_rcnn", "polarmask"):
        model = train_model(detector, 300)
        copy = ese.Segmenter.from_config(model.get_config())  # The copy has no optimizer.
        copy.set_weights(model.get_weights())
        copy.save(f"{detector}.keras")
        model_paths.append(f"{detector}.keras")
    expected["instances"] = {path: segment_images(path) for path in model_paths}

    run_command("predict onnx images --out predictions --pixel-size 0.5")
    run_command("bulk onnx images --out shards")
    expected["indexes"] = {}
    for descriptor in ("invariant", "coefficients"):
        options = f"--descriptor {descriptor} --field plate=7 --pixel-size 0.5"
        run_command(f"index add {descriptor}.index images --model onnx {options}")
        expected["indexes"][descriptor] = describe_index(f"{descriptor}.index")
    expected["directory"] = str(WORKING_DIRECTORY)
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main()
