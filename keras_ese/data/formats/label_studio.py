"""Label Studio's JSON export: a list of tasks, with coordinates in percent of the image size."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keras_ese.data.boxes import add_box, rotate_ring
from keras_ese.data.builder import NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.text_files import read_json, wrap_parse_errors
from keras_ese.errors import DataError
from keras_ese.imaging.listing import is_image_filename
from keras_ese.shapes.primitives import make_ellipse, make_rectangle

# Label Studio prefixes the name of an uploaded file with eight hexadecimal digits.
_UPLOAD_PREFIX = re.compile(r"^.*/[0-9a-f]{8}-(?=[^/]+$)")


class _Result(msgspec.Struct):
    type: str
    value: dict[str, Any] = {}
    original_height: int | None = None
    original_width: int | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the JSON files that list Label Studio tasks with region labels."""
    paths = directory.list_json_files("label_studio")
    return [LabelFile(path, directory.infer_split(path, use_filename=True)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add one annotation of each task to `builder`: its ground truth, or else its last one."""
    builder.annotation_term = "result"
    for path, _, _ in label_files:
        tasks = read_json(path, list[_Task])
        names = [_get_image_name(task, path) for task in tasks]
        stored_paths = directory.resolve_image_paths(names, path)
        original_names = [_UPLOAD_PREFIX.sub("", name) for name in names]
        original_paths = directory.resolve_image_paths(original_names, path)
        for task, stored, original in zip(tasks, stored_paths, original_paths, strict=True):
            image_path = stored if stored.is_file() else original
            annotations = [entry for entry in task.annotations if not entry.was_cancelled]
            if not annotations:
                builder.add_fault(image_path, "image with no labels")
                continue
            results = max(reversed(annotations), key=lambda entry: entry.ground_truth).result
            sizes = [(result.original_height, result.original_width) for result in results]
            if record := builder.add_image(image_path, path, next(filter(all, sizes), (0, 0))):
                for number, result in enumerate(results, 1):
                    with wrap_parse_errors(f"{path}, result {number} on {image_path.name}"):
                        _add_result(result, number, record, builder)


def _get_image_name(task: _Task, path: Path) -> str:
    """Return the URL of a task's image, without the query of a signed URL."""
    for value in task.data.values():
        for name in (str(value), str(value).partition("?")[0]):
            if is_image_filename(name):
                return name
    raise DataError(f"{path}: a task's `data` names no image. Received: {task.data}.")


def _add_result(result: _Result, number: int, record: ImageRecord, builder: DatasetBuilder) -> None:
    """Add one instance or one fault for a region. Results that are not regions are skipped."""
    value, shape_type = result.value, result.type.removesuffix("labels")
    y_scale, x_scale = (side / 100 for side in record.size)
    if shape_type == "brush":
        raise DataError(
            f"{record.label_path} has Label Studio brush masks, which are not read from this "
            'format. Export the project in the "Brush labels to COCO" format.'
        )
    if shape_type == "polygon":
        ring = (np.array(value["points"], float) * (x_scale, y_scale)).ravel().tolist()
    elif shape_type == "ellipse":
        center = (value["x"] * x_scale, value["y"] * y_scale)
        radii = (value["radiusX"] * x_scale, value["radiusY"] * y_scale)
        ring = make_ellipse(*center, *radii, math.radians(value.get("rotation", 0)))
    else:
        if shape_type == "rectangle":
            parse_ring = partial(_parse_box, value, x_scale, y_scale)
            add_box(builder, record, _get_class_name(result), number, parse_ring)
        elif shape_type == "keypoint":
            builder.skip_annotation(record, number, NO_AREA)
        elif value.keys() & {"points", "vertices", "imageDataURL", "rle"}:
            builder.skip_annotation(record, number, "region of an unsupported type")
        return
    builder.add_instance(record, _get_class_name(result), number, [ring])


def _get_class_name(result: _Result) -> str:
    return str((result.value.get(result.type) or ["object"])[0])


def _parse_box(value: dict[str, Any], x_scale: float, y_scale: float) -> list[float]:
    """Convert a rectangle, which is rotated about its first corner, to a flat polygon."""
    left, top = value["x"] * x_scale, value["y"] * y_scale
    right, bottom = left + value["width"] * x_scale, top + value["height"] * y_scale
    ring = make_rectangle(left, top, right, bottom)
    return rotate_ring(ring, value.get("rotation", 0), complex(left, top))
