"""The images of all splits of a dataset, with their boxes, outlines and output paths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.common.files import normalize_filename
from keras_ese.data.boxes import BoxCollector
from keras_ese.data.builder import IGNORE_CLASS
from keras_ese.data.discovery import FORMAT_READERS, DiscoveredLabels
from keras_ese.data.faults import Fault
from keras_ese.data.naming_conventions import IMAGE_WORDS, parse_split_name
from keras_ese.data.sample import IGNORE_LABEL, Sample
from keras_ese.imaging.listing import is_image_filename
from keras_ese.shapes.regions import Region, region_to_rle

# A box with this IoU with the bounding box of an outline of its class annotates the same object.
_MIN_DUPLICATE_IOU = 0.85


@dataclass(slots=True)
class SourceObject:
    """One annotated object, crowd region or ignore region.

    Attributes:
        class_name: The name of the class, or `IGNORE_CLASS`.
        is_crowd: Whether it is a crowd region of its class.
        region: The annotation to copy unchanged. It is empty if the object has only boxes.
        boxes: The `(4, 2)` corners of each box to convert to an outline.
    """

    class_name: str
    is_crowd: bool
    region: Region
    boxes: list[np.ndarray]


@dataclass(slots=True)
class SourceImage:
    """An image, its annotations, and the path of its copy relative to the output directory."""

    sample: Sample
    objects: list[SourceObject]
    relative_path: Path

    def list_boxes(self) -> list[np.ndarray]:
        """List the boxes of all objects, in order."""
        return [box for source_object in self.objects for box in source_object.boxes]


def read_source_images(
    labels: DiscoveredLabels, page: int | None, channels: Sequence[int] | None
) -> tuple[list[SourceImage], list[Fault]]:
    """Read the images of every split, and the faults of the annotations that are skipped."""
    images, faults, used_stems = [], [], set[str]()
    for split in labels.list_splits() or [None]:
        _, label_files = labels.select_split(split)
        collector = BoxCollector(page)
        FORMAT_READERS[labels.format].read_labels(label_files, labels.directory, collector)
        samples = collector.build_samples(channels, keep_missing=False)
        class_names = [name for name, _ in collector.resolve_classes().values()]
        for sample in samples:
            if sample.content is not None or sample.path.is_file():
                objects = list(_separate_boxes(sample, class_names, collector))
                path = Path(split or "", _get_relative_path(sample.path, labels.directory.root))
                images.append(SourceImage(sample, objects, _reserve_stem(path, used_stems)))
        faults += collector.faults
    return images, faults


def _separate_boxes(
    sample: Sample, class_names: list[str], collector: BoxCollector
) -> Iterator[SourceObject]:
    """Separate the boxes of each object from its outline. Crowd and ignore boxes stay regions."""
    objects = []
    for label, is_crowd, region in zip(sample.labels, sample.crowd, sample.regions, strict=True):
        boxes: list[np.ndarray] = []
        if not is_crowd and not isinstance(region, dict):
            rings, region = region, []
            for ring in rings:
                (boxes if collector.claim_box(sample.path, ring) else region).append(ring)
        if label == IGNORE_LABEL:
            objects.append(SourceObject(IGNORE_CLASS, False, region, boxes))
        else:
            objects.append(SourceObject(class_names[label], bool(is_crowd), region, boxes))
    outline_boxes: dict[str, list[np.ndarray]] = {}
    for entry in objects:
        if entry.region and not entry.is_crowd:
            rle = region_to_rle(entry.region, sample.height, sample.width)
            outline_boxes.setdefault(entry.class_name, []).append(coco_mask.toBbox(rle))
    for entry in objects:
        if references := outline_boxes.get(entry.class_name):
            entry.boxes = [box for box in entry.boxes if not _is_duplicate(box, references)]
        if entry.region or entry.boxes:
            yield entry


def _is_duplicate(box: np.ndarray, references: list[np.ndarray]) -> bool:
    """Test whether the corners `box` match any `[left, top, width, height]` in `references`."""
    bounds = np.array([[*box.min(axis=0), *np.ptp(box, axis=0)]])
    ious = coco_mask.iou(bounds, np.array(references), [0] * len(references))
    return bool(ious.max() >= _MIN_DUPLICATE_IOU)


def _get_relative_path(image_path: Path, root: Path) -> Path:
    """Return the path under `root`, without `images/` and the directories that name a split."""
    parts = image_path.relative_to(root).parts[:-1] if image_path.is_relative_to(root) else ()
    names = [name for name in parts if not (parse_split_name(name) or name.lower() in IMAGE_WORDS)]
    # Readers skip hidden files, and a video frame has no suffix.
    filename = image_path.name.lstrip(".") + ("" if is_image_filename(image_path.name) else ".png")
    return Path(*(name.lstrip(".") for name in names), filename)


def _reserve_stem(path: Path, used_stems: set[str]) -> Path:
    """Number `path` if another image has its stem, because both would share one JSON file."""
    candidate, number = path, 1
    while (key := normalize_filename(str(candidate.with_suffix("")))) in used_stems:
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    used_stems.add(key)
    return candidate
