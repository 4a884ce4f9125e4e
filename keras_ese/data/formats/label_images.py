"""Label images, which have one ID or color per instance, and masks with one instance per file."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_ese.data.builder import IGNORE_CLASS, UNREADABLE_IMAGE, WRONG_SIZE, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.faults import Fault
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.mask_pairing import MaskMatcher, find_cellpose_flows, find_masks
from keras_ese.data.mask_values import (
    MaskByValue,
    encode_mask_values,
    read_instance_ids,
    separate_instances,
)
from keras_ese.data.naming_conventions import is_ignore_class_name
from keras_ese.data.sample import describe_size_mismatch
from keras_ese.errors import DataError, ImageError
from keras_ese.imaging.listing import IMAGE_SUFFIXES
from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.shapes.rle import encode_cropped_mask

_LABEL_STUDIO_MASK_NAME = re.compile(r"task-\d+-annotation-\d+-by-")


class _MaskFile(NamedTuple):
    """A mask file. `class_name` is `None` for a label image, and a string for an instance mask."""

    path: Path
    class_name: str | None = None


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the image files whose directory or filename identifies them as masks."""
    if directory.path.is_file():
        return []
    mask_paths = find_masks(directory) - find_cellpose_flows(directory)
    paths = [path for path in directory.list_files(*IMAGE_SUFFIXES) if str(path) in mask_paths]
    return [LabelFile(path, directory.infer_split(path)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Match each mask file to its image, and add its instances to `builder`."""
    image_paths = sorted(set(directory.image_paths) - find_masks(directory))
    mask_paths = [str(label_file.path) for label_file in label_files]
    masks_by_image = _group_masks_by_image(mask_paths, MaskMatcher(image_paths, directory))
    label_images: list[tuple[ImageRecord, MaskByValue]] = []
    image_pages = [
        (image_path, mask_files, page)
        for image_path, mask_files in masks_by_image.items()
        for page in _list_pages(image_path, mask_files[0].path, builder.page)
    ]
    for image_path, mask_files, page in image_pages:
        record = None
        for path, class_name in mask_files:
            try:
                instance_ids = read_instance_ids(path, page)
            except ImageError as error:
                builder.faults.append(Fault.from_image_error(path, UNREADABLE_IMAGE, error))
                continue
            record = record or builder.add_image(image_path, path, instance_ids.shape, page=page)
            if record is None:
                continue
            if instance_ids.shape != record.size:
                detail = describe_size_mismatch(instance_ids.shape, record.size)
                builder.add_fault(path, WRONG_SIZE, detail)
            elif class_name is None:
                mask_by_value, ignore_region = encode_mask_values(instance_ids)
                label_images.append((record, mask_by_value))
                if ignore_region:
                    builder.add_instance(record, IGNORE_CLASS, -1, masks=[ignore_region])
            elif instance_ids.any() or class_name != IGNORE_CLASS:
                rle = encode_cropped_mask(instance_ids > 0, 0, 0, *record.size)
                builder.add_instance(record, class_name or "object", path.name, masks=[rle])
    builder.report_unlabeled_images(
        path for path in image_paths if Path(path) not in masks_by_image
    )

    instance_masks = separate_instances([mask_by_value for _, mask_by_value in label_images])
    for (record, _), instances in zip(label_images, instance_masks, strict=True):
        for instance_id, rle in instances.items():
            builder.add_instance(record, "object", instance_id, masks=[rle])


def _list_pages(image_path: Path, mask_path: Path, page: int | None) -> Sequence[int | None]:
    """Return every page index if the mask is a stack and `page` is `None`, and otherwise `page`."""
    if page is not None or mask_path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        return [page]
    try:
        mask_page_count = read_image_metadata(mask_path).page_count
        if mask_page_count == 1:
            return [None]
        image_page_count = read_image_metadata(image_path).page_count
    except ImageError:
        return [None]  # The fault is recorded when the file is read.
    if image_page_count != mask_page_count:
        raise DataError(
            f"{mask_path} has {mask_page_count} pages, but its image {image_path} has "
            f"{image_page_count}. A label stack must have one page for each page of the image."
        )
    return range(mask_page_count)


def _group_masks_by_image(
    mask_paths: list[str], matcher: MaskMatcher
) -> dict[Path, list[_MaskFile]]:
    """Group masks by image path. An unmatched mask gets a nonexistent path, `<stem>.*`."""
    image_by_mask = {mask_path: matcher.match_label_image(mask_path) for mask_path in mask_paths}
    label_image_directories = {
        os.path.dirname(mask_path) for mask_path, image_path in image_by_mask.items() if image_path
    }
    masks_by_image: dict[Path, list[_MaskFile]] = defaultdict(list)
    for mask_path, image_path in image_by_mask.items():
        path = Path(mask_path)
        may_be_instance_mask = os.path.dirname(mask_path) not in label_image_directories
        if image_path and is_ignore_class_name(path.parent.name):
            masks_by_image[Path(image_path)].append(_MaskFile(path, IGNORE_CLASS))
        elif image_path:
            mask_files = masks_by_image[Path(image_path)]
            if other_paths := [file.path for file in mask_files if file.class_name is None]:
                raise DataError(
                    f"{other_paths[0]} and {path} are both label images of {image_path}. "
                    "Pass the path of the mask directory to read."
                )
            mask_files.append(_MaskFile(path))
        elif _LABEL_STUDIO_MASK_NAME.match(path.name):
            raise DataError(
                f"{path} is a Label Studio brush mask, whose name identifies a task but no image. "
                'Export the project in the "Brush labels to COCO" format.'
            )
        elif (match := matcher.match_instance_mask(mask_path)) and (
            may_be_instance_mask or is_ignore_class_name(match.class_name)
        ):
            masks_by_image[Path(match.image_path)].append(_MaskFile(path, match.class_name))
        else:
            masks_by_image[path.with_name(f"{path.stem}.*")].append(_MaskFile(path))
    return masks_by_image
