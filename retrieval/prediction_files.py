"""Read the COCO file in an output directory of `predict`."""

import csv
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from keras_ese.common.files import JOURNAL_FILENAME
from keras_ese.data.text_files import read_json
from keras_ese.errors import DataError
from retrieval.records import PIXEL_UNIT
from retrieval.units import Scale, validate_scale


class ImagePredictions(NamedTuple):
    """The saved predictions for one image of `image_size`, a height and a width.

    `channels`, `digest` and `model` are None in a directory from an earlier release.
    """

    path: Path
    image_size: tuple[int, int]
    outlines: list[np.ndarray]
    labels: list[str]
    scores: list[float | None]
    page: int | None
    channels: list[int] | None
    digest: str | None
    model: str | None
    scale: Scale | None


class _Image(Struct):
    id: int | str
    file_name: str
    height: int
    width: int
    page: int | None = None
    channels: list[int] | None = None
    digest: str | None = None
    model: str | None = None
    pixel_size: float | None = None
    unit: str | None = None
    path: str | None = None


class _Category(Struct):
    id: int
    name: str


class _Annotation(Struct):
    image_id: int | str
    category_id: int
    segmentation: tuple[list[float]]
    score: float | None = None


class _PredictionFile(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def find_prediction_file(path: Path) -> Path | None:
    """Return the COCO file if `path` is an output directory of `predict`, or leads to that file."""
    path = path.absolute()
    for directory in (path, *path.parents[:2]):
        coco_path = directory / "coco" / "annotations.json"
        is_output_directory = (directory / JOURNAL_FILENAME).is_file()
        if is_output_directory and path in (directory, coco_path.parent, coco_path):
            return coco_path
    return None


def read_predictions(path: Path) -> list[ImagePredictions]:
    """Read the predictions for each image from a path that `find_prediction_file` accepts.

    Raises:
        DataError: There is no COCO file of predictions at `path`, or it is malformed.
    """
    coco_path = find_prediction_file(path)
    if coco_path is None or not coco_path.is_file():
        raise DataError(f"{path} is not an output directory of `predict` with the coco format.")
    content = _read_coco_file(coco_path)
    class_names = {category.id: category.name for category in content.categories}
    annotations = defaultdict(list)
    for annotation in content.annotations:
        annotations[annotation.image_id].append(annotation)
    directory = coco_path.resolve().parents[1]
    has_old_entries = any(image.digest is None for image in content.images)
    table_scales = _read_table_scales(directory / "images.csv") if has_old_entries else {}
    predictions = []
    for image in content.images:
        path = Path(os.path.normpath(directory / (image.path or Path("coco", image.file_name))))
        scale = None
        if image.pixel_size is not None and image.unit:
            scale = Scale(image.pixel_size, image.unit)
        elif image.digest is None:
            scale = _select_scale(table_scales.get((path.name, image.page or 0), {}), path)
        validate_scale(scale.pixel_size if scale else None)
        rows = annotations[image.id]
        predictions.append(
            ImagePredictions(
                path,
                (image.height, image.width),
                [np.reshape(row.segmentation[0], (-1, 2)) for row in rows],
                [class_names[row.category_id] for row in rows],
                [row.score for row in rows],
                image.page,
                image.channels,
                image.digest,
                image.model,
                scale,
            )
        )
    return predictions


def _read_coco_file(path: Path) -> _PredictionFile:
    try:
        return read_json(path, _PredictionFile)
    except DataError as error:
        # Only the standard parser accepts the lone surrogates of a file name that is not UTF-8.
        try:
            return msgspec.convert(json.loads(path.read_bytes()), _PredictionFile)
        except ValueError:
            raise error from None


def _read_table_scales(path: Path) -> dict[tuple[str, int], dict[Path, Scale]]:
    """Read the scale of each image from `images.csv`, grouped by file name and page."""
    scales: dict[tuple[str, int], dict[Path, Scale]] = defaultdict(dict)
    if not path.is_file():
        return scales
    with path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            for row in csv.DictReader(file):
                if row.get("pixel_size"):
                    source, scale = (
                        Path(row["source"]),
                        Scale(float(row["pixel_size"]), row["unit"]),
                    )
                    scales[source.name, int(row["page"])][source] = scale
        except (KeyError, ValueError, csv.Error) as error:
            raise DataError(f"{path}: cannot read the pixel sizes: {error}") from error
    return scales


def _select_scale(scales: dict[Path, Scale], path: Path) -> Scale | None:
    """Select the calibration of `path` among those of the images with the same file name."""
    # The table has absolute paths, which are out of date if the directories were moved.
    candidates = {scales[path]} if path in scales else set(scales.values())
    scale = candidates.pop() if len(candidates) == 1 else None
    return scale if scale and scale.unit != PIXEL_UNIT else None
