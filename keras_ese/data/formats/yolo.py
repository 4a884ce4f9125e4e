"""YOLO-seg: one text file per image, with a class index and a normalized polygon on each line."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from keras_ese.common.files import normalize_filename, walk_files
from keras_ese.data.boxes import add_box
from keras_ese.data.builder import IGNORE_CLASS, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.mask_pairing import MaskMatcher
from keras_ese.data.naming_conventions import parse_split_name
from keras_ese.data.text_files import read_head, read_lines, wrap_parse_errors
from keras_ese.data.yolo_rows import RowLayout, infer_row_layout
from keras_ese.errors import DataError
from keras_ese.imaging.listing import is_image_filename
from keras_ese.shapes.primitives import make_rectangle

# Matches a line with a class index and at least four numbers.
_LABEL_LINE_PATTERN = re.compile(
    rb"(^|\r)[^\w\r\n]{0,9}\d+(\.0*|\.\d+[eE]\+\d+)?([ \t]+[-+\d.,eE]+){4,}[ \t]*(\r|$)",
    re.MULTILINE,
)
_CLASS_LIST_FILENAMES = ("classes.txt", "obj.names", "classes.names")
# Coordinates are normalized, so the size of a missing image has to be assumed.
_FALLBACK_IMAGE_SIZE = (640, 640)
_LAYOUT_SAMPLE_ROW_COUNT = 200


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the label files of the splits in a YAML config, or else all that the dataset has.

    An image without a label file is listed too, with the path that its label file would have.
    """
    for path in directory.list_files(".yaml", ".yml"):
        if config := _read_config(path):
            if label_files := _find_configured_label_files(path, config):
                return label_files
            if path == directory.path:
                directory = DatasetDirectory(path.parent)
    return _scan_label_files(directory)


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the polygons of each label file to `builder`."""
    builder.annotation_term = "line"
    class_names = _read_class_names(directory, label_files[0].path)
    rows = (
        values[1:]
        for path, _, _ in label_files
        if path.is_file()
        for _, values in _parse_rows(path)
    )
    layout = infer_row_layout(list(islice(rows, _LAYOUT_SAMPLE_ROW_COUNT)), directory.path)
    used_indices: set[int] = set()
    for path, _, image_path in sorted(label_files, key=lambda label_file: label_file.path):
        record = builder.add_image(image_path or path, path, fallback_size=_FALLBACK_IMAGE_SIZE)
        if record is None:
            continue
        if path.is_file():
            _add_instances(record, class_names, layout, builder)
            used_indices.update(key for key in record.class_keys if isinstance(key, int))
        else:
            builder.add_fault(record.path, "image with no label file, taken as background")
    class_names = class_names or {index: f"class_{index}" for index in sorted(used_indices)}
    for class_index, name in class_names.items():
        builder.declare_class(class_index, name, class_index)


def _parse_rows(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the line number and the values of each row of a label file."""
    for line_number, line in enumerate(read_lines(path), 1):
        if line and not line.startswith("#"):
            with wrap_parse_errors(f"{path}, line {line_number}"):
                values = np.array(line.split(), float)
                int(values[0])  # Raises if the class index is not finite.
            yield line_number, values


def _add_instances(
    record: ImageRecord, class_names: dict[int, str], layout: RowLayout, builder: DatasetBuilder
) -> None:
    """Add one instance, or one fault, for each line of an image's label file."""
    height, width = record.size
    for line_number, values in _parse_rows(record.label_path):
        class_index = int(values[0])
        class_key = IGNORE_CLASS if class_index == -1 else class_index
        coordinates = layout.extract_coordinates(values[1:])
        coordinates = coordinates * np.resize((width, height), len(coordinates))
        is_listed = class_index in class_names or class_index == -1 or not class_names
        if class_index != values[0] or class_index < -1 or not is_listed:
            builder.skip_annotation(record, line_number, "label of an unlisted class")
        elif len(coordinates) == 4:
            add_box(builder, record, class_key, line_number, partial(_parse_box, *coordinates))
        else:
            builder.add_instance(record, class_key, line_number, [coordinates.tolist()])


def _parse_box(x: float, y: float, width: float, height: float) -> list[float]:
    """Convert the center and the size of a box to a flat polygon."""
    return make_rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _scan_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find label files by their content, and match them to images by name."""
    text_paths = [
        path for path in directory.list_files(".txt") if path.name not in _CLASS_LIST_FILENAMES
    ]
    label_directories = {
        path.parent for path in text_paths if _LABEL_LINE_PATTERN.search(read_head(path)[:100_000])
    }
    if not label_directories:
        return []
    matcher = MaskMatcher(directory.image_paths, directory)
    label_files = []
    for path in text_paths:
        if path.parent in label_directories:
            match = matcher.match_stem(normalize_filename(path.stem), str(path))
            if match or _LABEL_LINE_PATTERN.search(read_head(path)):
                image_path = Path(match) if match else path.with_suffix(".*")
                label_files.append(LabelFile(path, directory.infer_split(path), image_path))
    if not directory.path.is_dir():
        return label_files

    # As in Ultralytics, an unlabeled image in a directory with labeled ones is a background image.
    split_by_directory = {image.parent: split for _, split, image in label_files if image}
    labeled_images = {label_file.image_path for label_file in label_files}
    for image_path in map(Path, directory.image_paths):
        if image_path.parent in split_by_directory and image_path not in labeled_images:
            split = split_by_directory[image_path.parent]
            label_files.append(LabelFile(_get_label_path(image_path), split, image_path))
    return label_files


def _read_config(path: Path) -> dict[str, Any] | None:
    """Parse a YAML file, or return `None` if it is not a dataset config with a `names` key."""
    if not re.search(rb"\bnames\W{0,9}:", read_head(path)):
        return None
    with wrap_parse_errors(path):
        try:
            # `BaseLoader` keeps every scalar a string, so a class can be named `no` or `007`.
            config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
    return config if isinstance(config, dict) and "names" in config else None


def _find_configured_label_files(config_path: Path, config: dict[str, Any]) -> list[LabelFile]:
    """List the label files of a config's splits, or none if its `train` split has no labels."""
    entries_by_split = {parse_split_name(key): value for key, value in config.items()}
    label_files: dict[Path, LabelFile] = {}
    with wrap_parse_errors(config_path):
        configured_root = config_path.parent / config.get("path", "").replace("\\", "/")
        base_directories = [configured_root, config_path.parent]
        for split in ("train", "val", "test"):
            entries = entries_by_split.get(split) or []
            for entry in [entries] if isinstance(entries, str) else entries:
                for path, image_path in _expand_split_entry(entry, base_directories):
                    # An image that is in several splits stays in the first.
                    label_files.setdefault(path, LabelFile(path, split, image_path))
    labeled_splits = {split for path, split, _ in label_files.values() if path.is_file()}
    if entries_by_split.get("train") and "train" not in labeled_splits:
        return []
    return [label_file for label_file in label_files.values() if label_file.split in labeled_splits]


def _resolve_path(entry: str, base_directories: list[Path]) -> Path | None:
    """Find the longest trailing part of the path `entry` that exists under a base directory."""
    # Configs often have another machine's paths, and Roboflow prefixes a spurious `../`.
    parts = Path(entry.replace("\\", "/")).parts
    relative_paths = [Path(*parts[start:]) for start in range(len(parts))]
    relative_paths.sort(key=lambda path: ".." in path.parts)
    candidates = (
        Path(os.path.normpath(base / path)) for path in relative_paths for base in base_directories
    )
    return next((path for path in candidates if path.exists()), None)


def _expand_split_entry(entry: str, base_directories: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield `(label_path, image_path)` for an image directory or a text file that lists images."""
    path = _resolve_path(entry, base_directories)
    if path is None:
        return
    if not path.is_dir():
        for line in filter(None, read_lines(path)):
            image_path = _resolve_path(line, [path.parent, *base_directories]) or path.parent / line
            yield _get_label_path(image_path), image_path
        return
    image_paths = [Path(file) for file in walk_files(path) if is_image_filename(file)]
    label_paths = [_get_label_path(image_path) for image_path in image_paths]
    yield from zip(label_paths, image_paths, strict=True)
    # The caller keeps the first pair of each label file, so these add only the missing images.
    for label_directory in {label_path.parent for label_path in label_paths}:
        for label_path in sorted(label_directory.glob("[!.]*.txt")):
            if label_path.name not in _CLASS_LIST_FILENAMES:
                yield label_path, label_path.with_suffix(".*")


def _get_label_path(image_path: Path) -> Path:
    """Return the image's sibling `.txt` if it exists, or else replace `images/` with `labels/`."""
    sibling_path = image_path.with_suffix(".txt")
    prefix, separator, suffix = str(sibling_path).rpartition(f"{os.sep}images{os.sep}")
    if separator and not sibling_path.exists():
        return Path(prefix or os.sep, "labels", suffix)
    return sibling_path


def _read_class_names(directory: DatasetDirectory, label_path: Path) -> dict[int, str]:
    """Read the names from the config that the user passed, or the nearest above `label_path`."""
    # If the user passed the directory of one split, the names may be in its parent.
    root = directory.root.parent if parse_split_name(directory.root.name) else directory.root
    ancestor_files = [
        path
        for parent in label_path.parents
        if parent.is_relative_to(root)
        for pattern in ("*.y*ml", *_CLASS_LIST_FILENAMES)
        for path in sorted(parent.glob(pattern))
    ]
    config_paths = directory.list_files(".yaml", ".yml")
    if directory.path in config_paths:
        candidates = [*config_paths, *ancestor_files]
    else:
        candidates = [*ancestor_files, *config_paths]
    for path in candidates:
        if path.name in _CLASS_LIST_FILENAMES:
            return dict(enumerate(filter(None, read_lines(path))))
        if config := _read_config(path):
            if "kpt_shape" in config:
                raise DataError(
                    f"{path} has `kpt_shape`, so its labels are pose keypoints, not outlines. "
                    "Export the dataset for segmentation."
                )
            with wrap_parse_errors(path):
                return _parse_class_names(config["names"])
    return {}


def _parse_class_names(names: Any) -> dict[int, str]:
    """Convert the `names` value of a config to a mapping that is sorted by class index."""
    if isinstance(names, str):
        raise ValueError(f"`names` must be a list or map each index to a name, not {names!r}")
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(index), name.strip()) for index, name in items))
