"""Box annotations, which are faults in training and prompts for `keras-ese outline`."""

from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.faults import BOX_ONLY
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.text_files import wrap_parse_errors


class BoxCollector(DatasetBuilder):
    """A builder that loads each box as a polygon of four corners, and can identify it later."""

    def __init__(self, page: int | None = None) -> None:
        super().__init__(page)
        self.box_counts: Counter[tuple[Hashable, ...]] = Counter()

    def claim_box(self, image_path: Path, ring: np.ndarray) -> bool:
        """Test whether a polygon of the image at `image_path` was annotated as a box.

        Each box matches once, because an outline can have the same corners as a box.
        """
        key = (image_path, *ring.ravel().tolist())
        if is_box := self.box_counts[key] > 0:
            self.box_counts[key] -= 1
        return is_box


def mark_box(builder: DatasetBuilder, record: ImageRecord, ring: list[float]) -> None:
    """Mark a flat `ring` as a box, for the formats whose rectangles are also valid outlines."""
    if isinstance(builder, BoxCollector):
        builder.box_counts[record.path, *ring] += 1


def add_box(
    builder: DatasetBuilder,
    record: ImageRecord,
    class_key: Hashable,
    annotation_id: object,
    parse_ring: Callable[[], list[float]],
    is_crowd: bool = False,
) -> None:
    """Add a box as an instance if `builder` is a `BoxCollector`, and otherwise as a fault.

    Args:
        builder: The builder of the dataset.
        record: The image that contains the box.
        class_key: The key of the box's class.
        annotation_id: The ID or number that identifies the annotation in messages.
        parse_ring: A function that returns the corners as a flat polygon. It is only called for a
            `BoxCollector`, so that a malformed box does not prevent training.
        is_crowd: Whether the box is a crowd region.
    """
    if not isinstance(builder, BoxCollector):
        builder.skip_annotation(record, annotation_id, BOX_ONLY)
        return
    location = f"{builder.annotation_term} {annotation_id} on {record.path.name}"
    with wrap_parse_errors(f"{record.label_path}, {location}"):
        ring = parse_ring()
    mark_box(builder, record, ring)
    builder.add_instance(record, class_key, annotation_id, [ring], is_crowd=is_crowd)


def rotate_ring(ring: list[float], degrees: float, pivot: complex) -> list[float]:
    """Rotate a flat polygon clockwise about the point `x + yj`."""
    if not degrees:
        return ring
    points = np.array(ring, np.float64).view(np.complex128)
    return (pivot + (points - pivot) * np.exp(1j * np.radians(degrees))).view(np.float64).tolist()
