"""COCO JSON, including the dialects of CVAT, Roboflow, COCO Annotator, Label Studio, LVIS, TACO."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from keras_ese.data.boxes import add_box
from keras_ese.data.builder import IGNORE_CLASS, NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.faults import BOX_ONLY
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.mask_values import RGB_PACKING_WEIGHTS
from keras_ese.data.text_files import read_json, wrap_parse_errors
from keras_ese.errors import DataError
from keras_ese.imaging.decoding import read_label_image
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.primitives import make_rectangle
from keras_ese.shapes.rle import decode_run_lengths, encode_label_image, encode_run_lengths

type _Id = int | str

# The official COCO download has files for these tasks in the same directory as `instances_*.json`.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None
    # `predict` writes both. Other tools use `path` for a location on their own machine.
    digest: Any = None
    path: Any = None

    @property
    def name(self) -> str:
        """`file_name`, or else the last two components of `coco_url`, which is all LVIS has."""
        return self.file_name or "/".join((self.coco_url or str(self.id)).split("/")[-2:])


class _PanopticSegment(msgspec.Struct, gc=False):
    id: int
    category_id: int | str
    iscrowd: bool | float | None = False


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str | None = None
    id: Any = None
    iscrowd: bool | float | None = False
    ignore: Any = False
    # Parsed one at a time, so that a large file's numbers are never all Python objects at once.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    bbox: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw()
    attributes: msgspec.Raw = msgspec.Raw()
    # A panoptic annotation has these instead: a PNG of segment IDs, and the list of its segments.
    file_name: Any = None
    segments_info: list[_PanopticSegment] | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str | int | None = None
    supercategory: Any = None
    isthing: Any = True


class _ImageList(msgspec.Struct):
    images: list[_Image]


class _CocoFile(_ImageList):
    # LIVECell maps each annotation's ID to the annotation.
    annotations: list[_Annotation] | dict[str, _Annotation] | None = None
    categories: list[_Category] | None = None

    def list_annotations(self) -> list[_Annotation]:
        """List the annotations in the order of the file."""
        if isinstance(self.annotations, dict):
            return list(self.annotations.values())
        return self.annotations or []


_decode_rings = msgspec.json.Decoder(list[list[float]]).decode


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the COCO files, except those of other tasks if any instance file exists."""
    paths = directory.list_json_files("coco")
    paths = [path for path in paths if not path.name.startswith(_OTHER_TASK_PREFIXES)] or paths
    return [LabelFile(path, directory.infer_split(path, use_filename=True)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the content of COCO files to `builder`, merging their categories by name."""
    builder.annotation_term = "annotation"
    name_by_class_key: dict[_Id, str] = {}
    for label_file in label_files:
        path = label_file.path
        content = read_json(path, _CocoFile)
        record_by_image_id = _add_images(content.images, path, directory, builder)
        if any(annotation.segments_info for annotation in content.list_annotations()):
            _expand_panoptic_annotations(content, path)
        with wrap_parse_errors(path):
            class_key_by_category = _declare_classes(content, name_by_class_key, builder)
        _add_annotations(content, record_by_image_id, class_key_by_category, path, builder)
        image_paths = {record.path for record in record_by_image_id.values() if record}
        _check_shared_images(image_paths, label_file.split, directory, builder)


def read_image_ids(path: Path, directory: DatasetDirectory) -> dict[Path, int | str]:
    """Read the image list of a COCO file, without its annotations.

    Args:
        path: The COCO file.
        directory: The dataset in which to resolve the image names.

    Returns:
        A mapping from the path of each image to its ID.

    Raises:
        DataError: If the file is malformed.
    """
    images = read_json(path, _ImageList).images
    image_paths = _resolve_image_paths(images, path, directory)
    return {
        image_path: _normalize_id(image.id)
        for image_path, image in zip(image_paths, images, strict=True)
    }


def _resolve_image_paths(
    images: Sequence[_Image], path: Path, directory: DatasetDirectory
) -> list[Path]:
    """Resolve each image by the `path` that `predict` wrote if it exists, or else by its name."""
    names = []
    for image in images:
        # `path` is relative to the output directory, which is the parent of `coco`.
        name = os.path.join(os.pardir, str(image.path))
        is_found = image.digest and (path.parent / name).is_file()
        names.append(name if is_found else image.name)
    return directory.resolve_image_paths(names, path)


def _check_shared_images(
    image_paths: set[Path], split: str | None, directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Record a fault for each of `image_paths` that the file of another split lists too.

    A held-out split loses the images that `train` has, unless that would leave it empty.
    """
    if split in (None, "trainval"):
        return
    # Images in a split's own directory are not compared, which avoids parsing the other files.
    if all(
        path.is_relative_to(directory.root) and directory.infer_split(path) == split
        for path in {os.path.dirname(path): path for path in image_paths}.values()
    ):
        return
    for other_path, other_split, _ in find_label_files(directory):
        if other_split not in (split, None, "trainval"):
            # A malformed file is reported when its own split is loaded.
            with suppress(DataError):
                other_image_paths = read_image_ids(other_path, directory)
                shared_paths = set(
                    filter(Path.is_file, image_paths.intersection(other_image_paths))
                )
                for path in sorted(shared_paths):
                    builder.add_fault(path, "image in two splits", f"also in {other_path.name}")
                if other_split == "train" and shared_paths != image_paths:
                    builder.remove_images(shared_paths)


def _expand_panoptic_annotations(content: _CocoFile, path: Path) -> None:
    """Replace each panoptic annotation by one annotation per segment, omitting stuff classes."""
    categories = content.categories or []
    stuff_ids = {category.id for category in categories if not category.isthing}
    content.categories = [category for category in categories if category.isthing]
    annotations = []
    for annotation in content.list_annotations():
        png_path = path.with_suffix("") / str(annotation.file_name)
        if not png_path.is_file():
            raise DataError(f"{path} is COCO panoptic, but its segment map {png_path} is missing.")
        pixels = read_label_image(png_path)
        segment_ids = pixels @ RGB_PACKING_WEIGHTS[::-1][: pixels.shape[2]]
        rle_by_id = dict(encode_label_image(segment_ids))
        for segment in annotation.segments_info or ():
            if segment.category_id not in stuff_ids:
                rle = rle_by_id.get(segment.id)
                mask = rle and {"size": rle["size"], "counts": rle["counts"].decode()}
                annotations.append(
                    _Annotation(
                        annotation.image_id,
                        segment.category_id,
                        segment.id,
                        segment.iscrowd,
                        segmentation=msgspec.Raw(msgspec.json.encode(mask)),
                    )
                )
    content.annotations = annotations


def _normalize_id(id_: _Id) -> _Id:
    """Convert `"7"` to `7`, because some converters quote only some occurrences of an ID."""
    return int(id_) if isinstance(id_, str) and id_.isdecimal() and str(int(id_)) == id_ else id_


def _add_images(
    images: list[_Image], path: Path, directory: DatasetDirectory, builder: DatasetBuilder
) -> dict[_Id, ImageRecord | None]:
    """Add the images, and return the record of each image ID, or `None` for an unusable image."""
    record_by_id: dict[_Id, ImageRecord | None] = {}
    name_by_id: dict[_Id, str] = {}
    image_paths = _resolve_image_paths(images, path, directory)
    for image, image_path in zip(images, image_paths, strict=True):
        image_id = _normalize_id(image.id)
        if name_by_id.setdefault(image_id, image.name) != image.name:
            raise DataError(
                f"{path}: {name_by_id[image_id]} and {image.name} both have the image id "
                f"{image_id}, so their annotations are ambiguous. Give each image a unique id."
            )
        if image_id not in record_by_id:
            with wrap_parse_errors(f"{path}, image {image_id}"):
                size = (round(image.height or 0), round(image.width or 0))
            record_by_id[image_id] = builder.add_image(image_path, path, size, image_id)
    return record_by_id


def _declare_classes(
    content: _CocoFile, name_by_key: dict[_Id, str], builder: DatasetBuilder
) -> dict[_Id | None, _Id]:
    """Map the category IDs to class keys, and extend `name_by_key`, which all files share."""
    raw_ids = {annotation.category_id for annotation in content.list_annotations()}
    used_ids = {_normalize_id(id_) for id_ in raw_ids if id_ not in (None, -1)}
    categories = content.categories or [_Category(id_) for id_ in sorted(used_ids, key=str)]
    if not categories:
        return {None: "object"}
    parent_names = {str(category.supercategory) for category in categories}
    earlier_key_by_name = {name: key for key, name in name_by_key.items()}
    key_by_id: dict[_Id | None, _Id] = {}
    for category in categories:
        category_id = _normalize_id(category.id)
        name = str(category_id if category.name is None else category.name)
        is_root = category.supercategory == "none" and name in parent_names
        if is_root and category_id not in used_ids:
            continue  # Roboflow adds an unused root category that is named after the project.
        if category_id in key_by_id and name_by_key[key_by_id[category_id]] != name:
            first_name = name_by_key[key_by_id[category_id]]
            raise ValueError(f"the category id {category_id} is both {first_name!r} and {name!r}")
        if name in earlier_key_by_name:
            key = earlier_key_by_name[name]
        elif name_by_key.get(category_id, name) == name:
            key = category_id
        else:  # An earlier file uses this ID for another class.
            key = name
        key_by_id[category_id] = key
        name_by_key[key] = name
        builder.declare_class(key, name, key if isinstance(key, int) else None)
    return key_by_id


def _add_annotations(
    content: _CocoFile,
    record_by_image_id: dict[_Id, ImageRecord | None],
    class_key_by_category: dict[_Id | None, _Id],
    path: Path,
    builder: DatasetBuilder,
) -> None:
    """Add one instance, or one fault, for each annotation."""
    class_key_by_category = {-1: IGNORE_CLASS, **class_key_by_category}
    # supervision gives all categories this parent, and sets `iscrowd` on every mask that has a hole
    # or several pieces.
    parent_names = {str(category.supercategory) for category in content.categories or ()}
    is_supervision_file = parent_names == {"common-objects"}
    for index, annotation in enumerate(content.list_annotations()):
        annotation_id = index if annotation.id is None else annotation.id
        image_id, category_id = annotation.image_id, annotation.category_id
        record = record_by_image_id.get(image_id) or record_by_image_id.get(_normalize_id(image_id))
        if record is None:
            if _normalize_id(image_id) not in record_by_image_id:
                builder.add_fault(path, "label of an unlisted image", f"annotation {annotation_id}")
            continue
        if isinstance(category_id, str):
            category_id = _normalize_id(category_id)
        if category_id not in class_key_by_category:
            builder.skip_annotation(record, annotation_id, "label of an unlisted category")
            continue
        masks: Sequence[Rle] = ()
        try:
            rings = _decode_rings(annotation.segmentation)
        except msgspec.ValidationError:
            with wrap_parse_errors(f"{path}, annotation {annotation_id}"):
                rings, masks = _parse_segmentation(msgspec.json.decode(annotation.segmentation))
        if masks and any(tuple(mask["size"]) != record.size for mask in masks):
            builder.skip_annotation(record, annotation_id, "mask of another size than its image")
        elif masks or any(rings):
            if len(rings) > 2 and all(len(ring) == 2 for ring in rings):
                rings = [list(chain.from_iterable(rings))]  # One ring as a list of `[x, y]` pairs.
            # CVAT, identified by its `occluded` attribute, sets `iscrowd` on every brush mask.
            is_cvat_mask = bool(masks) and b'"occluded"' in bytes(annotation.attributes)
            is_object_mask = is_cvat_mask or (bool(masks) and is_supervision_file)
            is_crowd = (bool(annotation.iscrowd) and not is_object_mask) or annotation.ignore == 1
            class_key = class_key_by_category[category_id]
            builder.add_instance(record, class_key, annotation_id, rings, masks, is_crowd)
        elif re.search(rb"[1-9]", annotation.bbox):  # Placeholders are null, empty or all zeros.
            is_crowd = bool(annotation.iscrowd) or annotation.ignore == 1
            class_key = class_key_by_category[category_id]
            parse_ring = partial(_parse_box, annotation.bbox)
            add_box(builder, record, class_key, annotation_id, parse_ring, is_crowd)
        else:
            kind = NO_AREA if annotation.keypoints else BOX_ONLY
            builder.skip_annotation(record, annotation_id, kind)


def _parse_box(bbox: msgspec.Raw) -> list[float]:
    """Convert `[left, top, width, height]` to a flat polygon."""
    values = msgspec.json.decode(bbox, type=list[float], strict=False)
    if len(values) != 4:
        raise ValueError(f"`bbox` must be [left, top, width, height], not {values}")
    left, top, width, height = values
    return make_rectangle(left, top, left + width, top + height)


def _parse_segmentation(segmentation: Any) -> tuple[list[list[float]], list[Rle]]:
    """Parse RLE masks, or rings that are not nested, are in pairs or have quoted numbers."""
    if not segmentation:
        return [], []
    if not isinstance(segmentation, list) or not isinstance(segmentation[0], list | dict):
        segmentation = [segmentation]
    if isinstance(segmentation[0], dict):
        return [], [_parse_rle(mask["counts"], *mask["size"]) for mask in segmentation]
    rings = []
    for ring in segmentation:
        coordinates = chain(*ring) if ring and isinstance(ring[0], list) else ring
        rings.append([float("nan" if value is None else value) for value in coordinates])
    return rings, []


def _parse_rle(counts: str | list[int], height: int, width: int) -> Rle:
    """Validate compressed or uncompressed run lengths, and return them as a compressed RLE."""
    if isinstance(counts, str):
        rle = {"size": [height, width], "counts": counts.encode()}
        decode_run_lengths(rle)  # Raises if the string is corrupt.
        return rle
    remaining_pixels = height * width - sum(counts)
    if min(counts) < 0 or remaining_pixels < 0:
        raise ValueError(
            f"the runs in `counts` must be non-negative and sum to {width} x {height} pixels"
        )
    if remaining_pixels:
        # Some writers omit the final background run. Background runs have even indices.
        padding = [0] if len(counts) % 2 else []
        counts = [*counts, *padding, remaining_pixels]
    return encode_run_lengths(counts, height, width)
