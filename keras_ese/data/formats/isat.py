"""ISAT: one JSON file per image, with polygons in groups and layers."""

from collections.abc import Hashable, Sequence
from itertools import chain

import msgspec

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.shape_group import ShapeGroup, add_layered_groups
from keras_ese.data.text_files import read_json

_BACKGROUND_CLASS = "__background__"


class _Info(msgspec.Struct):
    name: str
    height: int | None = None
    width: int | None = None


class _Polygon(msgspec.Struct):
    category: str
    segmentation: list[tuple[float, float]]
    group: int | str | None = None
    layer: float = 0
    iscrowd: bool = False


class _IsatFile(msgspec.Struct):
    info: _Info
    objects: list[_Polygon]


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the JSON files whose description is `ISAT`."""
    paths = directory.list_json_files("isat")
    return [LabelFile(path, directory.infer_split(path)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add each file to `builder`. Polygons with the same category and group form one instance."""
    for path, _, _ in label_files:
        content = read_json(path, _IsatFile)
        image_path = directory.find_image_by_stem(path.parent, path.stem)
        image_path = image_path or directory.resolve_image_paths([content.info.name], path)[0]
        record = builder.add_image(image_path, path, (content.info.height, content.info.width))
        if record is None:
            continue
        groups: dict[Hashable, ShapeGroup] = {}
        for number, polygon in enumerate(content.objects, 1):
            is_single = not polygon.group or polygon.category == _BACKGROUND_CLASS
            key = number if is_single else (polygon.category, polygon.group)
            group = groups.setdefault(key, ShapeGroup(polygon.category, number))
            group.layer, group.is_crowd = polygon.layer, polygon.iscrowd
            group.rings.append(list(chain.from_iterable(polygon.segmentation)))
        add_layered_groups(groups.values(), _BACKGROUND_CLASS, record, builder)
    if directory.path.is_dir():
        builder.report_unlabeled_images(directory.image_paths)
