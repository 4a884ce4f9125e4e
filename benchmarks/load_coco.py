"""Measure the time and memory of loading a COCO file the size of train2017, against pycocotools.

    python benchmarks/load_coco.py [--instances 860000] [--repeats 3] [--file PATH]

The file and its images are generated, unless PATH exists. Each load runs in a fresh process,
and the two readers alternate. Times exclude the imports, and peak memory includes them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

LOADERS = {
    "pycocotools": ("from pycocotools.coco import COCO", "len(COCO(path).anns)"),
    "keras-ese": (
        "from keras_ese.data import Dataset",
        "sum(len(sample.labels) for sample in Dataset.load(path))",
    ),
}
PROGRAM = """
import json, resource, sys, time
{imports}
path, start = sys.argv[1], time.perf_counter()
count = {load}
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([count, seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)]))
"""
# The statistics of train2017.
INSTANCES_PER_IMAGE, CROWD_FRACTION, MULTI_PIECE_FRACTION = 7.27, 0.012, 0.12


def make_annotation(
    annotation_id: int, image_count: int, rng: np.random.Generator
) -> dict[str, object]:
    is_crowd = rng.random() < CROWD_FRACTION
    if is_crowd:
        edges = np.sort(rng.choice(480 * 640, 800, replace=False))
        counts = np.diff(edges, prepend=0, append=480 * 640).tolist()
        segmentation: object = {"counts": counts, "size": [480, 640]}
    else:
        rings = []
        for _ in range(1 + (rng.random() < MULTI_PIECE_FRACTION)):
            angles = np.sort(rng.uniform(0, 2 * np.pi, 6 + int(rng.exponential(20))))
            center = complex(*rng.uniform(100, 380, 2))
            points = center + rng.uniform(20, 99) * np.exp(1j * angles)
            rings.append(points.view(float).round(2).tolist())
        segmentation = rings
    return {
        "segmentation": segmentation,
        "area": rng.uniform(10, 9999),
        "iscrowd": int(is_crowd),
        "image_id": int(rng.integers(image_count)),
        "bbox": rng.uniform(0, 300, 4).round(2).tolist(),
        "category_id": int(rng.integers(1, 81)),
        "id": annotation_id,
    }


def write_dataset(path: Path, instances: int) -> None:
    rng, count = np.random.default_rng(0), int(instances / INSTANCES_PER_IMAGE) + 1
    images = [
        {
            "license": 1,
            "file_name": f"{id_:012}.jpg",
            "coco_url": f"http://images.example.org/train2017/{id_:012}.jpg",
            "height": 480,
            "width": 640,
            "date_captured": "2013-11-14 16:28:13",
            "flickr_url": f"http://photos.example.org/8035/{id_:012}_9c41dc1666_z.jpg",
            "id": id_,
        }
        for id_ in range(count)
    ]
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in range(1, 81)]
    write_images(path.with_name("train2017"), count)
    with path.open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for annotation_id in range(instances):
            text = json.dumps(make_annotation(annotation_id, count, rng), separators=(",", ": "))
            file.write(f",{text}" if annotation_id else text)
        file.write(f'], "categories": {json.dumps(categories)}}}')


def write_images(directory: Path, count: int) -> None:
    """Write a blank image under every name, because loading also checks the images."""
    directory.mkdir()
    for id_ in range(count):
        path, first = directory / f"{id_:012}.jpg", directory / f"{id_ - id_ % 1000:012}.jpg"
        if path == first:
            Image.new("RGB", (640, 480)).save(path)
        else:
            path.hardlink_to(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=860_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--file", type=Path)
    options = parser.parse_args()
    runs: dict[str, list[list[float]]] = {name: [] for name in LOADERS}
    with tempfile.TemporaryDirectory() as directory:
        path = options.file or Path(directory, "instances_train.json")
        if not path.exists():
            write_dataset(path, options.instances)
        print(f"{path.stat().st_size / 2**20:.0f} MiB")
        for _ in range(options.repeats):
            for name, (imports, load) in LOADERS.items():
                program = PROGRAM.format(imports=imports, load=load)
                output = subprocess.check_output(
                    [sys.executable, "-c", program, path], stderr=subprocess.DEVNULL
                )
                runs[name].append(json.loads(output.splitlines()[-1]))
    for name, rows in runs.items():
        if rows:
            count, seconds, peak = map(statistics.median, zip(*rows, strict=True))
            print(f"{name:12} {count:,.0f} instances  {seconds:.1f} s  {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
