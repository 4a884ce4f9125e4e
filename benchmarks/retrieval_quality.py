"""Measure the quality of matches, through the public API and with default settings.

python benchmarks/retrieval_quality.py DATA [mpeg7] [kimia99] [coco] [nuclei] [copies]
"""

import csv
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from retrieval_shapes import generate_shapes

import keras_ese as ese
from keras_ese.imaging.listing import find_images
from keras_ese.shapes.geometry import Polygons
from retrieval import ShapeIndex, outline_of, read_silhouette

RANKINGS = {"vector": False, "reranked": True}


def score_mpeg7(data_directory: Path, directory: Path) -> dict[str, float]:
    """Return the bullseye score: the percent of a class's 20 shapes that are among the top 40."""
    files = find_images(data_directory / "mpeg7")
    is_same_class = _search_same_class(
        files, [file.stem.rsplit("-", 1)[0] for file in files], directory, 40
    )
    return {name: 100 * hits.sum(axis=1).mean() / 20 for name, hits in is_same_class.items()}


def score_kimia99(data_directory: Path, directory: Path) -> dict[str, float]:
    """Count the shapes whose nearest other shape has their own class."""
    with (data_directory / "kimia99" / "labels.csv").open() as file:
        classes = {
            data_directory / "kimia99" / row["file"]: row["class"] for row in csv.DictReader(file)
        }
    is_same_class = _search_same_class(list(classes), list(classes.values()), directory, 2)
    return {name: int(hits[:, 1].sum()) for name, hits in is_same_class.items()}


def _search_same_class(
    files: list[Path], labels: list[str], directory: Path, k: int
) -> dict[str, np.ndarray]:
    outlines = [outline_of(read_silhouette(file)) for file in files]
    with ShapeIndex(directory) as index:
        index.add(outlines, labels=labels)
        return {
            name: np.array(
                [
                    [match.label == label for match in index.search(outline, k, rerank=rerank)]
                    for outline, label in zip(outlines, labels, strict=True)
                ]
            )
            for name, rerank in RANKINGS.items()
        }


def score_coco(data_directory: Path, directory: Path) -> dict[str, float]:
    """Score the coefficients of the validation labels, in a codec fitted on the training labels."""
    codec = ese.Codec.fit(ese.Dataset.load(data_directory / "coco", "train"))
    with ShapeIndex(directory, "coefficients", codec) as index:
        index.add(ese.Dataset.load(data_directory / "coco", "val").outlines())
        return _measure_iou_recall(index)


def score_nuclei(data_directory: Path, directory: Path) -> dict[str, float]:
    """Score the coefficients that the preset predicts for the test images."""
    model = ese.load("nuclei")
    with ShapeIndex(directory, "coefficients", model.info.codec) as index:
        for instances in model.segment(find_images(data_directory / "nuclei" / "test" / "images")):
            index.add(instances)
        return _measure_iou_recall(index)


def _measure_iou_recall(index: ShapeIndex) -> dict[str, float]:
    """Count how many of the 10 shapes with the best normalized IoU are among the top 20 matches."""
    shapes, (ids, vectors) = index.shapes(), index.vectors()
    polygons = Polygons.from_arrays([shape.polygon for shape in shapes])
    polygons = polygons.normalize(
        polygons.compute_centroids(), np.sqrt(polygons.compute_areas())[:, None] / 40
    )
    masks = np.zeros((len(shapes), 200, 200), np.float32)
    for mask, points in zip(masks, polygons, strict=True):
        cv2.fillPoly(mask, [np.rint((points + 100) * 16).astype(np.int32)], 1, shift=4)
    masks = masks.reshape(len(shapes), -1)
    rows, areas = np.arange(0, len(shapes), 4), masks.sum(axis=1)
    counts = []
    for row, intersections in zip(rows, masks[rows] @ masks.T, strict=True):
        expected_ids = ids[np.argsort(-intersections / (areas + areas[row] - intersections))[1:11]]
        match_ids = [match.id for match in index.search(shapes[row].polygon, 21)]
        nearest = ids[np.linalg.norm(vectors - vectors[row], axis=1).argsort()[:21]]
        counts.append(
            [
                np.isin(expected_ids, match_ids).sum(),
                np.isin(expected_ids, nearest).sum(),
                match_ids[0] == ids[row],
            ]
        )
    names = "search", "vector_alone", "itself_first"
    return {"shapes": len(shapes), **dict(zip(names, np.mean(counts, axis=0), strict=True))}


def score_transformed_copies(data_directory: Path, directory: Path) -> dict[str, float]:
    """Measure how often a rotated, mirrored, scaled and resampled shape is first of 100,000."""
    rng = np.random.default_rng(3)
    shapes = generate_shapes(100_000, rng)
    queries = []
    for shape in shapes[:1000]:
        resampled = Polygons.from_arrays([shape]).resample(rng.integers(50, 200), rng.random(1))
        points = resampled[0] @ [-1, 1j]
        points *= np.exp(rng.uniform(-1.5, 1.5) + 1j * rng.uniform(0, 2 * np.pi))
        queries.append(np.stack([points.real, points.imag], axis=1))
    with ShapeIndex(directory) as index:
        ids = index.add(shapes)[: len(queries)]
        return {
            name: 100
            * np.equal(
                [index.search(query, 1, rerank=rerank)[0].id for query in queries], ids
            ).mean()
            for name, rerank in RANKINGS.items()
        }


if __name__ == "__main__":
    studies = {
        "mpeg7": score_mpeg7,
        "kimia99": score_kimia99,
        "coco": score_coco,
        "nuclei": score_nuclei,
        "copies": score_transformed_copies,
    }
    for name in sys.argv[2:] or studies:
        with TemporaryDirectory() as directory:
            metrics = studies[name](Path(sys.argv[1]), Path(directory))
        print(name, json.dumps({key: round(float(value), 2) for key, value in metrics.items()}))
