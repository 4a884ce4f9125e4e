"""Compare test mask AP with Ultralytics, for equal training time.

    python benchmarks/accuracy DATA --work DIRECTORY [--minutes 15] [--seeds 0 1]
        [--sets nuclei ...]

`keras-ese` has the included weights and `keras-ese-resnet18` ImageNet weights. The other models
start from random weights.
The models' runs alternate. A finished run is kept in DIRECTORY, so the command resumes.
Every model is scored by the same code, on masks at the original size.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

import keras_ese as ese
from keras_ese.evaluation.average_precision import compute_precisions
from keras_ese.evaluation.matching import Masks
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.pieces import merge_pieces
from keras_ese.training.augmentation.flip_labels import compute_flipped_labels
from keras_ese.training.auto_config import resolve_model_options
from keras_ese.training.options import ModelOptions

sys.path.append(str(Path(__file__).parents[1]))
from environment import describe_machine, install_peers

# The additional arguments of `keras-ese train`, by model name.
TRAIN_ARGUMENTS = {
    "keras-ese": [],
    "keras-ese-random": ["--set", "pretrained=false"],
    "keras-ese-quarter": ["--set", "pretrained=false"],
    "keras-ese-resnet18": ["--backbone", "resnet18"],
}
MODEL_NAMES = (*TRAIN_ARGUMENTS, "yolo11n-seg", "yolo26n-seg")
# The training time of these models is `--minutes` multiplied by this factor.
TIME_FACTORS = {"keras-ese-quarter": 0.25, "keras-ese-resnet18": 2}
TILE_SIZE = 256


def write_yolo_dataset(data_directory: Path, directory: Path) -> None:
    """Write YOLO-seg files, with the input size and the contrast that our own defaults choose."""
    train = ese.Dataset.load(data_directory, "train")
    scaling = resolve_model_options(train, None, ModelOptions.from_dict({}))[1].scaling
    for split in ("train", "test"):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        for image_index, sample in enumerate(ese.Dataset.load(data_directory, split)):
            pixels = sample.image()
            low, high = scaling.measure_levels(pixels)
            pixels = np.uint8(np.clip((pixels - low) / max(high - low, 1), 0, 1) * 255)
            rows = [row for row in np.flatnonzero(~sample.crowd) if sample.pieces()[row]]
            outlines = Polygons.from_arrays([merge_pieces(sample.pieces()[row])[0] for row in rows])
            tiled = split == "train" and not scaling.long_side
            height, width = (min(side, TILE_SIZE) if tiled else side for side in pixels.shape[:2])
            for top in _compute_tile_offsets(sample.height, height):
                for left in _compute_tile_offsets(sample.width, width):
                    shifted = outlines.transform(np.array([[1, 0, -left], [0, 1, -top]]))
                    clipped, kept_indices = shifted.clip(width, height)
                    lines = [
                        f"{sample.labels[rows[row]]} "
                        + " ".join(map(str, (outline / (width, height)).ravel().round(5)))
                        for outline, row, area in zip(
                            clipped, kept_indices, clipped.compute_areas(), strict=True
                        )
                        if area > 4
                    ]
                    name = f"{image_index:05}_{top}_{left}"
                    tile = pixels[top : top + height, left : left + width, ::-1]
                    cv2.imwrite(str(directory / "images" / split / f"{name}.png"), tile)
                    (directory / "labels" / split / f"{name}.txt").write_text("\n".join(lines))
    names = train.class_names
    config = {
        "path": str(directory),
        "train": "images/train",
        "val": "images/train",
        "names": names,
    }
    (directory / "data.yaml").write_text(json.dumps(config))
    has_sided_classes = (compute_flipped_labels(names, None) != np.arange(len(names))).any()
    settings = {
        "size": scaling.long_side or TILE_SIZE,
        "native": not scaling.long_side,
        "flip": not has_sided_classes,
    }
    (directory / "settings.json").write_text(json.dumps(settings))


def _compute_tile_offsets(length: int, side: int) -> list[int]:
    return np.linspace(0, length - side, int(np.ceil(length / side - 0.1)), dtype=int).tolist()


def train_keras_ese(
    name: str, data_directory: Path, run_directory: Path, minutes: float, seed: int
) -> float:
    command = [
        Path(sys.executable).with_name("keras-ese"),
        "train",
        data_directory,
        "--out",
        run_directory,
    ]
    command += TRAIN_ARGUMENTS[name]
    subprocess.run([*command, "--minutes", str(minutes), "--set", f"seed={seed}"], check=True)
    return ese.evaluate(ese.load(run_directory), ese.Dataset.load(data_directory, "test"))[
        "mask_ap"
    ]


def train_peer(
    name: str, data_directory: Path, run_directory: Path, minutes: float, seed: int
) -> float:
    directory = run_directory.with_name(f"{data_directory.name}-yolo")
    if not (directory / "settings.json").exists():
        write_yolo_dataset(data_directory, directory)
    run_directory.mkdir(exist_ok=True)
    script = Path(__file__).resolve().with_name("train_ultralytics.py")
    with (run_directory / "log.txt").open("w") as log:
        command = [install_peers(), script, name, directory, str(minutes), str(seed)]
        subprocess.run(command, cwd=run_directory, stdout=log, stderr=log, check=True)
    test = ese.Dataset.load(data_directory, "test")
    ground_truth = [
        Masks(sample.rles(), sample.labels, sample.crowd, np.ones(len(sample.labels)))
        for sample in test
    ]
    predictions = [
        Masks(rles, np.array(labels), np.zeros(len(rles), bool), np.array(scores))
        for rles, labels, scores in json.loads((run_directory / "predictions.json").read_text())
    ]
    return float(compute_precisions(predictions, ground_truth, len(test.class_names)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--sets", nargs="+", default=["nuclei", "carparts", "people"])
    parser.add_argument("--contenders", nargs="+", choices=MODEL_NAMES, default=MODEL_NAMES)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in arguments.sets:
        for seed in arguments.seeds:
            scores = []
            for model_name in arguments.contenders:
                minutes = arguments.minutes * TIME_FACTORS.get(model_name, 1)
                run_directory = arguments.work.resolve() / f"{name}-{model_name}-{minutes:g}-{seed}"
                job_arguments = arguments.data.resolve() / name, run_directory, minutes, seed
                if not (run_directory / "ap.txt").exists():
                    score = (train_peer if "yolo" in model_name else train_keras_ese)(
                        model_name, *job_arguments
                    )
                    (run_directory / "ap.txt").write_text(f"{100 * score:.1f}")
                scores.append((run_directory / "ap.txt").read_text())
            rows.append(" | ".join([name, str(seed), *scores]))
    print(
        f"{describe_machine()}; {arguments.minutes:g} minutes\n\ndata | seed |",
        " | ".join(arguments.contenders),
    )
    print(*rows, sep="\n")
