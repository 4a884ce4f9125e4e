"""Pascal VOC detection labels: one XML file per image, with a box for each object."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from keras_ese.common.files import normalize_filename
from keras_ese.data.boxes import add_box
from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.formats.voc import read_split_lists
from keras_ese.data.text_files import read_head, wrap_parse_errors
from keras_ese.shapes.primitives import make_rectangle


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the XML files, with the splits that `ImageSets/Main` or their directories assign."""
    read_splits = cache(partial(read_split_lists, task="Main"))
    label_files = []
    for path in directory.list_files(".xml"):
        if re.search(rb"<annotation[\s>]", read_head(path)[:4096]):
            listed_split = read_splits(path.parent.parent).get(normalize_filename(path.stem))
            label_files.append(LabelFile(path, listed_split or directory.infer_split(path)))
    return label_files


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the boxes of each XML file to `builder`."""
    for path, split, _ in label_files:
        with wrap_parse_errors(path):
            root = ElementTree.parse(path).getroot()
            height, width = (
                round(float(root.findtext(f"size/{key}") or 0)) for key in ("height", "width")
            )
        image_path = _find_image(path, root.findtext("filename", "").strip(), split, directory)
        if record := builder.add_image(image_path, path, (height, width)):
            for number, element in enumerate(root.iterfind("object"), 1):
                class_name = element.findtext("name", "").strip() or "object"
                add_box(builder, record, class_name, number, partial(_parse_box, element))


def _find_image(
    label_path: Path, filename: str, split: str | None, directory: DatasetDirectory
) -> Path:
    """Find the image by the XML file's stem, or else by `filename`, which renaming leaves stale."""
    image_path = directory.resolve_image_paths([label_path.stem], label_path, split)[0]
    if image_path.is_file() or not filename:
        return image_path
    return directory.resolve_image_paths([filename], label_path, split)[0]


def _parse_box(element: Element) -> list[float]:
    """Convert the `<bndbox>` of an `<object>` to a flat polygon."""
    values = {child.tag: child.text or "" for child in element.iterfind("bndbox/*")}
    return make_rectangle(*(float(values[key]) for key in ("xmin", "ymin", "xmax", "ymax")))
