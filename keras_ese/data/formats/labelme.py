"""LabelMe: one JSON file per image, with polygons, rectangles, circles, masks and groups."""

import base64
import io
import math
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from keras_ese.data.boxes import mark_box
from keras_ese.data.builder import IGNORE_CLASS, NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.shape_group import ShapeGroup
from keras_ese.data.text_files import read_json, wrap_parse_errors
from keras_ese.imaging.listing import is_image_filename
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.primitives import make_ellipse, make_rectangle
from keras_ese.shapes.rle import encode_cropped_mask

_BOX_SHAPE_TYPES = ("rectangle", "oriented_rectangle", "rotation")
_CLOSED_SHAPE_TYPES = ("polygon", "circle", "mask", *_BOX_SHAPE_TYPES)
# The key in a shape's `flags` that marks a crowd region.
CROWD_FLAG = "iscrowd"
NUMBERED_LABEL = re.compile(r"(?P<class_name>.+)-(?P<number>\d{1,9})")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None
    flags: Any = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the JSON files that have LabelMe's keys."""
    paths = directory.list_json_files("labelme")
    return [LabelFile(path, directory.infer_split(path)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the shapes of each LabelMe file to `builder`."""
    builder.annotation_term = "shape"
    images = []
    for label_file in label_files:
        content = read_json(label_file.path, _LabelMeFile)
        with wrap_parse_errors(label_file.path):
            record = _add_image(content, label_file.path, directory, builder)
        if record is not None:
            images.append((record, content.shapes))
    _convert_instance_numbers([shapes for _, shapes in images])
    for record, shapes in images:
        _add_shapes(shapes, record, builder)
    if directory.path.is_dir():
        builder.report_unlabeled_images(directory.image_paths)


def _convert_instance_numbers(shapes_by_image: list[list[_Shape]]) -> None:
    """Replace labels such as `cow-2` by a class and a `group_id`, if they number instances.

    Instance numbers count up from 0 or 1 in most images, and few shapes repeat one. Numbered
    classes, such as `grade-2`, do neither.
    """
    numbered_shapes: dict[str, dict[int, list[tuple[int, _Shape]]]] = defaultdict(dict)
    for image_index, shapes in enumerate(shapes_by_image):
        for shape in shapes:
            match = NUMBERED_LABEL.fullmatch(str(shape.label).strip())
            if match and shape.group_id is None:
                entries = numbered_shapes[match["class_name"]].setdefault(image_index, [])
                entries.append((int(match["number"]), shape))
    for class_name, entries_by_image in numbered_shapes.items():
        number_sets = [{number for number, _ in entries} for entries in entries_by_image.values()]
        entries = list(chain.from_iterable(entries_by_image.values()))
        # Deleted shapes leave a few gaps in the numbers.
        consecutive_fraction = np.mean([max(set_) <= 1.25 * len(set_) for set_ in number_sets])
        counts = list(map(len, number_sets))
        if max(counts) > 1 and consecutive_fraction >= 0.8 and len(entries) <= 1.5 * sum(counts):
            for number, shape in entries:
                shape.label, shape.group_id = class_name, f"-{number}"


def _add_image(
    content: _LabelMeFile, label_path: Path, directory: DatasetDirectory, builder: DatasetBuilder
) -> ImageRecord | None:
    """Add the image with the JSON file's stem, or else `imagePath`, or else `imageData`."""
    name = (content.image_path or "").replace("\\", "/")
    if not is_image_filename(name):
        name = label_path.stem
    image_path = label_path.parent / name
    if image_path.stem != label_path.stem or not image_path.is_file():
        # Users rename an image and its JSON file together, which leaves `imagePath` stale.
        image_path = (
            directory.find_image_by_stem(label_path.parent, label_path.stem)
            or directory.resolve_image_paths([name], label_path)[0]
        )
    embedded_image = None
    if not image_path.is_file() and content.image_data and content.image_data != "null":
        embedded_image = base64.b64decode(content.image_data)
    size = (content.image_height, content.image_width)
    image_path = Path(os.path.normpath(image_path))
    return builder.add_image(image_path, label_path, size, content=embedded_image)


def _add_shapes(shapes: list[_Shape], record: ImageRecord, builder: DatasetBuilder) -> None:
    """Add the shapes of one image. Those with the same label and `group_id` form one instance."""
    groups: dict[Hashable, ShapeGroup] = {}
    for number, shape in enumerate(shapes, 1):
        class_name = str(shape.label).strip() or "object"
        shape_type = shape.shape_type or "polygon"
        if class_name == "-1":
            class_name = IGNORE_CLASS
        if class_name == "_background_":
            builder.skip_annotation(record, number, f"shape marked {class_name}")
        elif shape_type not in _CLOSED_SHAPE_TYPES:
            builder.skip_annotation(record, number, NO_AREA)
        else:
            group_key = number if shape.group_id is None else (class_name, shape.group_id)
            group = groups.setdefault(group_key, ShapeGroup(class_name, number))
            with wrap_parse_errors(f"{record.label_path}, shape {number}"):
                if shape_type == "mask":
                    group.masks.append(_parse_mask(shape, record.size))
                else:
                    group.rings.append(_parse_ring(shape_type, shape.points))
            if shape_type in _BOX_SHAPE_TYPES:
                mark_box(builder, record, group.rings[-1])
            if isinstance(shape.flags, dict) and shape.flags.get(CROWD_FLAG):
                group.is_crowd = True
    for group in groups.values():
        number = group.first_shape_number
        builder.add_instance(
            record, group.class_name, number, group.rings, group.masks, group.is_crowd
        )


def _parse_ring(shape_type: str, points: list[tuple[float, float]]) -> list[float]:
    """Convert the points of a rectangle, a circle or a polygon to a flat list of coordinates."""
    if len(points) == 2 and shape_type == "rectangle":
        return make_rectangle(*points[0], *points[1])
    if len(points) == 2 and shape_type == "circle":
        radius = math.dist(*points)
        return make_ellipse(*points[0], radius, radius)
    return list(chain.from_iterable(points))


def _parse_mask(shape: _Shape, image_size: tuple[int, int]) -> Rle:
    """Convert a mask shape: a base64 PNG of the box whose corners are `shape.points`."""
    try:
        mask = Image.open(io.BytesIO(base64.b64decode(shape.mask or ""))).convert("L")
    except OSError, Image.DecompressionBombError:
        raise ValueError("`mask` is not a readable base64-encoded PNG") from None
    left, top = (int(min(coordinates)) for coordinates in zip(*shape.points, strict=True))
    return encode_cropped_mask(np.asarray(mask), left, top, *image_size)
