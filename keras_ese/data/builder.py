"""Validation of the annotations that a format reader parses, and their assembly into samples."""

import os
import unicodedata
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.data.faults import Fault
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.naming_conventions import is_ignore_class_name
from keras_ese.data.polygon_validation import find_invalid_polygons
from keras_ese.data.sample import IGNORE_LABEL, Sample, describe_size_mismatch
from keras_ese.errors import DataError, ImageError
from keras_ese.imaging.decoding import MAX_PIXELS, read_image_size
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.regions import Region, region_to_rle

MAX_VERTICES_PER_POLYGON = 1_000_000
MAX_INSTANCES_PER_IMAGE = 1_000_000

# Values of `Fault.kind` that several modules use.
MISSING_IMAGE = "missing image"
UNREADABLE_IMAGE = "unreadable image"
WRONG_SIZE = "image of the wrong size"
NO_AREA = "point or line, with no area"

# The class name, and the class key, of a region that is ignored for all classes.
IGNORE_CLASS = "__ignore__"

# The sizes of this many images are verified on loading; the others are verified on decoding.
_MAX_HEADER_CHECKS = 10_000
# Polygons are validated in batches of about this many coordinates.
_COORDINATE_BATCH_SIZE = 200_000
_PLACEHOLDER_CLASS_NAMES = ("_background_", "__background__")


@dataclass(slots=True)
class _PendingInstance:
    """An instance whose polygons are buffered for batch validation."""

    record: ImageRecord
    instance_index: int
    annotation_id: object
    ring_count: int


def _normalize_class_key(key: Hashable) -> Hashable:
    """Unify the spellings of a class name that look identical: outer spaces and Unicode forms."""
    return unicodedata.normalize("NFC", key.strip()) if isinstance(key, str) else key


class DatasetBuilder:
    """An accumulator of images, classes and instances, which records invalid ones as faults.

    Attributes:
        annotation_term: The format's term for an annotation, such as `"shape"` or `"line"`.
            Messages print it before an `annotation_id`.
        page: The page to read from each image stack.
        faults: The faults recorded so far.
    """

    def __init__(self, page: int | None = None) -> None:
        self.annotation_term = "object"
        self.page = page
        self.faults: list[Fault] = []
        self._records: list[ImageRecord] = []
        self._label_path_by_image: dict[Path, Path] = {}
        self._declared_classes: dict[Hashable, tuple[str, int | None]] = {}
        self._pending_instances: list[_PendingInstance] = []
        self._pending_coordinates = array("d")
        self._pending_vertex_counts = array("q")

    def declare_class(self, key: Hashable, name: str, category_id: int | None = None) -> None:
        """Declare a class, unless `key` is already declared.

        Classes keep their declaration order. Keys that are used but never declared follow in
        sorted order, and serve as their own names.

        Args:
            key: The value that `add_instance` receives as `class_key`.
            name: The class name.
            category_id: The class's ID in the annotation file, if it has one.
        """
        self._declared_classes.setdefault(_normalize_class_key(key), (name, category_id))

    def add_image(
        self,
        path: Path,
        label_path: Path,
        size: tuple[int | None, int | None] = (None, None),
        image_id: int | str | None = None,
        content: bytes | None = None,
        fallback_size: tuple[int, int] | None = None,
        page: int | None = None,
    ) -> ImageRecord | None:
        """Add an image.

        Args:
            path: The path of the image file.
            label_path: The path of the file that annotates the image.
            size: The height and width in the annotation file. If either is `None` or 0, both are
                read from the image header.
            image_id: The image's ID in the annotation file.
            content: The encoded image, if the annotation file embeds it.
            fallback_size: The height and width to assume if the image file is missing.
            page: The page that `label_path` annotates. The default is the builder's `page`.

        Returns:
            The record to pass to `add_instance`, or `None` if the size cannot be determined, in
            which case a fault is recorded.

        Raises:
            DataError: If the size is out of range, or another file already annotates the image.
        """
        height, width = fallback_size if fallback_size and not path.is_file() else size
        if not height or not width:
            try:
                height, width = read_image_size(content or path)
            except ImageError as error:
                kind = UNREADABLE_IMAGE if content or path.exists() else MISSING_IMAGE
                self.faults.append(Fault.from_image_error(path, kind, error))
                return None
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise DataError(
                f"{label_path}: the declared size of {path.name} is {width} x {height} px, but an "
                f"image must have 1 to {MAX_PIXELS:,} pixels. Correct its width and height."
            )
        first_label_path = self._label_path_by_image.setdefault(path, label_path)
        if first_label_path != label_path and content is None:
            raise DataError(
                f"{first_label_path} and {label_path} both label {path}. "
                "Remove one of them, or pass the path of the file to read."
            )
        page = self.page if page is None else page
        record = ImageRecord(path, label_path, (height, width), image_id, content, page)
        self._records.append(record)
        return record

    def add_instance(
        self,
        record: ImageRecord,
        class_key: Hashable,
        annotation_id: object,
        rings: Sequence[list[float]] = (),
        masks: Sequence[Rle] = (),
        is_crowd: bool = False,
    ) -> None:
        """Add one instance, whose region is the union of `rings` and `masks`.

        Invalid rings and empty masks are skipped and recorded as faults.

        Args:
            record: The image that contains the instance.
            class_key: The key of the instance's class.
            annotation_id: The ID or number that identifies the annotation in messages.
            rings: Polygons as flat `[x0, y0, x1, y1, ...]` lists of pixel coordinates.
            masks: RLE masks of the size of the image.
            is_crowd: Whether the instance is a crowd region.

        Raises:
            DataError: If a ring has too many vertices, or the image has too many instances.
        """
        ring_count = 0
        for ring in rings:
            coordinate_count = len(ring)
            if coordinate_count > 2 * MAX_VERTICES_PER_POLYGON:
                raise DataError(
                    f"{record.label_path}, {self.annotation_term} {annotation_id}: a polygon has "
                    f"{coordinate_count // 2:,} points; the limit is {MAX_VERTICES_PER_POLYGON:,}. "
                    "Simplify the polygon."
                )
            if coordinate_count % 2:
                kind = "polygon with an odd number of coordinates"
                self.skip_annotation(record, annotation_id, kind)
            elif coordinate_count < 6:
                self.skip_annotation(record, annotation_id, "polygon of under 3 points")
            else:
                self._pending_coordinates.fromlist(ring)
                self._pending_vertex_counts.append(coordinate_count // 2)
                ring_count += 1
        region: Region = ()
        if masks:
            region = masks[0] if len(masks) == 1 else coco_mask.merge(list(masks))
            if not coco_mask.area(region):
                region = ()
                self.skip_annotation(record, annotation_id, "empty mask")
        if ring_count:
            pending = _PendingInstance(record, len(record.regions), annotation_id, ring_count)
            self._pending_instances.append(pending)
        elif not region:
            return
        record.class_keys.append(_normalize_class_key(class_key))
        record.crowd_flags.append(is_crowd)
        record.regions.append(region)
        if len(record.class_keys) > MAX_INSTANCES_PER_IMAGE:
            raise DataError(
                f"{record.label_path}: {record.path.name} has more than "
                f"{MAX_INSTANCES_PER_IMAGE:,} objects. Split the image into tiles."
            )
        if len(self._pending_coordinates) > _COORDINATE_BATCH_SIZE:
            self._flush_pending_rings()

    def skip_annotation(self, record: ImageRecord, annotation_id: object, kind: str) -> None:
        """Record a fault of the given `kind` for an annotation of `record` that is not loaded."""
        detail = f"{self.annotation_term} {annotation_id}, on {record.path.name}"
        self.add_fault(record.label_path, kind, detail)

    def report_unlabeled_images(self, image_paths: Iterable[str]) -> None:
        """Record a fault for each unlabeled image that shares a directory with a labeled one."""
        labeled_directories = {path.parent for path in self._label_path_by_image}
        for path in map(Path, image_paths):
            if path.parent in labeled_directories and path not in self._label_path_by_image:
                self.add_fault(path, "image with no labels")

    def remove_images(self, image_paths: set[Path]) -> None:
        """Remove the images at `image_paths`, with their instances."""
        self._records = [record for record in self._records if record.path not in image_paths]

    def add_fault(self, path: Path, kind: str, detail: str = "") -> None:
        """Record a fault in the file at `path`."""
        self.faults.append(Fault(str(path), kind, detail))

    def resolve_classes(self) -> dict[Hashable, tuple[str, int]]:
        """Assign a unique name and a unique category ID to each class.

        Returns:
            A mapping from each class key to `(name, category_id)`, in the order of the labels.
            It omits the keys of ignore regions, whose names are such as `IGNORE_CLASS`.
        """
        used_keys = {key for record in self._records for key in record.class_keys}
        declared = dict(self._declared_classes)
        for key in sorted(used_keys - set(declared), key=str):
            declared[key] = (str(key), None)
        # Roboflow lists a parent category that is never used, often under its only child's name.
        redundant_names = {*_PLACEHOLDER_CLASS_NAMES, *(declared[key][0] for key in used_keys)}
        assigned_names: set[str] = set()
        assigned_ids = {id_ for _, id_ in declared.values() if id_ is not None}
        classes = {}
        for key, (name, category_id) in declared.items():
            if is_ignore_class_name(name) or (key not in used_keys and name in redundant_names):
                continue
            if category_id is None:
                category_id = max(assigned_ids, default=0) + 1
                assigned_ids.add(category_id)
            unique_name = f"{name} ({category_id})" if name in assigned_names else name
            classes[key] = (unique_name, category_id)
            assigned_names.add(name)
        return classes or {"object": ("object", 1)}

    def build_samples(self, channels: Sequence[int] | None, keep_missing: bool) -> list[Sample]:
        """Finish validation, and create a sample for each usable image.

        Args:
            channels: The indices of the channels that the samples read.
            keep_missing: Whether to keep images whose file is missing. If all files are missing,
                the images are kept in either case.

        Returns:
            Samples whose `labels` index the result of `resolve_classes`.
        """
        self._flush_pending_rings()
        label_by_key = {key: label for label, key in enumerate(self.resolve_classes())}
        self._merge_duplicate_records()
        records = self._select_usable_records(keep_missing)
        image_ids = [record.image_id for record in records if record.image_id is not None]
        if len(set(image_ids)) != len(records):
            image_ids = list(range(1, len(records) + 1))
        samples = []
        for record, image_id in zip(records, image_ids, strict=True):
            valid_indices = [index for index, region in enumerate(record.regions) if region]
            keys = [record.class_keys[index] for index in valid_indices]
            labels = np.array([label_by_key.get(key, IGNORE_LABEL) for key in keys], np.int32)
            crowd = np.array([record.crowd_flags[index] for index in valid_indices], bool)
            samples.append(
                Sample(
                    path=record.path,
                    height=record.size[0],
                    width=record.size[1],
                    image_id=image_id,
                    labels=labels,
                    crowd=crowd | (labels == IGNORE_LABEL),
                    regions=[record.regions[index] for index in valid_indices],
                    content=record.content,
                    page=record.page,
                    channels=channels,
                )
            )
        return samples

    def _merge_duplicate_records(self) -> None:
        """Merge the records of an image that one annotation file lists more than once."""
        record_by_key: dict[Hashable, ImageRecord] = {}
        for record in self._records:
            key = (record.path, record.label_path, record.size, record.page)
            first_record = record_by_key.setdefault(key, record)
            if first_record is not record:
                first_record.merge_duplicate(record)
                self.add_fault(record.path, "image listed twice", f"in {record.label_path.name}")
        self._records = list(record_by_key.values())

    def _flush_pending_rings(self) -> None:
        """Validate the buffered rings in one batch, and add the valid ones to their instances."""
        if not self._pending_instances:
            return
        points = np.array(self._pending_coordinates).reshape(-1, 2)
        polygons = Polygons(points, np.array(self._pending_vertex_counts))
        image_sizes = np.repeat(
            [pending.record.size for pending in self._pending_instances],
            [pending.ring_count for pending in self._pending_instances],
            axis=0,
        )
        fault_kinds = find_invalid_polygons(polygons, image_sizes)
        offsets = [0, *polygons.counts.cumsum().tolist()]
        all_rings = [polygons.points[start:end] for start, end in pairwise(offsets)]
        end = 0
        for pending in self._pending_instances:
            record, instance_index = pending.record, pending.instance_index
            start, end = end, end + pending.ring_count
            rings = all_rings[start:end]
            if fault_kinds:
                kinds = [fault_kinds.get(ring_index) for ring_index in range(start, end)]
                rings = [ring for ring, kind in zip(rings, kinds, strict=True) if not kind]
                for kind in filter(None, kinds):
                    self.skip_annotation(record, pending.annotation_id, kind)
            if not record.regions[instance_index]:
                record.regions[instance_index] = rings
            elif rings:
                masks = [record.regions[instance_index], region_to_rle(rings, *record.size)]
                record.regions[instance_index] = coco_mask.merge(masks)
        self._pending_instances = []
        self._pending_coordinates = array("d")
        self._pending_vertex_counts = array("q")

    def _select_usable_records(self, keep_missing: bool) -> list[ImageRecord]:
        """Select the images that exist and have their declared size, or all if none exist."""
        exists_flags = [
            record.content is not None or os.path.isfile(record.path) for record in self._records
        ]
        keep_missing = keep_missing or not any(exists_flags)
        usable_records = []
        for index, (record, exists) in enumerate(zip(self._records, exists_flags, strict=True)):
            checks_header = index < _MAX_HEADER_CHECKS and record.content is None
            if not exists:
                self.add_fault(record.path, MISSING_IMAGE, f"named by {record.label_path.name}")
                if keep_missing:
                    usable_records.append(record)
            elif not checks_header or self._verify_image_size(record):
                usable_records.append(record)
        return usable_records

    def _verify_image_size(self, record: ImageRecord) -> bool:
        """Return whether the image header has `record.size`, and record a fault if not."""
        try:
            actual_size = read_image_size(record.path)
        except ImageError as error:
            self.faults.append(Fault.from_image_error(record.path, UNREADABLE_IMAGE, error))
            return False
        if actual_size != record.size:
            detail = describe_size_mismatch(record.size, actual_size)
            self.add_fault(record.path, WRONG_SIZE, detail)
        return actual_size == record.size
