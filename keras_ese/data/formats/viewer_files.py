"""The conventions that the label files of ImageJ and QuPath share.

Their coordinates refer to the stored pixels, whatever the orientation tag says, and each shape can
be on one plane of a stack.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.mask_pairing import match_label_files
from keras_ese.errors import DataError
from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.imaging.orientation import Orientation
from keras_ese.imaging.planes import (
    PlanePosition,
    convert_to_stored_coordinates,
    locate_plane,
    read_orientation,
)

# `predict` appends the page and the channels to the name of the image.
_SELECTION_SUFFIX = re.compile(r"(?<=.)(?:_page(?P<page>\d{4,}))?(?:_channel\d+(?:-\d+)*)?$")


class Plane(NamedTuple):
    """The zero-based depth and time point of a shape. `None` stands for every index of an axis."""

    z: int | None = None
    t: int | None = None

    def contains_position(self, position: PlanePosition) -> bool:
        """Test whether a shape on this plane is visible at `position`."""
        if position.stack_index is not None and self != Plane():
            # Viewers differ in whether the only axis of a stack is depth or time.
            return (self.z or 0) + (self.t or 0) == position.z + position.t
        return self.z in (None, position.z) and self.t in (None, position.t)


class ViewerImage(NamedTuple):
    """The image of one label file.

    Attributes:
        record: The record in the dataset builder.
        orientation: The orientation tag of the image file.
        positions: The planes of the selected page. It is empty unless a page of a stack is selected
            and the label file covers the whole stack.
    """

    record: ImageRecord
    orientation: Orientation
    positions: list[PlanePosition]

    def convert_ring(self, points: ArrayLike) -> list[float]:
        """Convert `x, y` pairs in stored pixels to a flat list in those of the upright image."""
        pairs = np.asarray(points, float).reshape(-1, 2)
        pairs = pairs[:, ::-1] if self.orientation.transpose else pairs
        flips = self.orientation._replace(transpose=False)  # A flip is its own inverse.
        return convert_to_stored_coordinates(pairs, self.record.size, flips).ravel().tolist()

    def contains_plane(self, plane: Plane) -> bool:
        """Test whether a shape on `plane` belongs to this image."""
        return not self.positions or any(map(plane.contains_position, self.positions))

    def validate_planes(self, planes: Sequence[Plane]) -> None:
        """Raise `DataError` if shapes on several planes would be merged into one image."""
        if not self.positions and len(set(planes) - {Plane()}) > 1:
            raise DataError(
                f"{self.record.label_path} has shapes on several planes. If {self.record.path} is "
                "a stack, select one with `page` (--page). Otherwise, save each plane as an image "
                "with its own labels."
            )


def match_viewer_files(paths: list[Path], directory: DatasetDirectory) -> list[LabelFile]:
    """Call `match_label_files`, and also match a name such as `a_page0002.zip` to `a.tif`."""
    stack_paths = [path.with_stem(_SELECTION_SUFFIX.sub("", path.stem)) for path in paths]
    matches = match_label_files(paths + stack_paths, directory)
    return [
        stack_match._replace(path=match.path) if _is_unmatched(match) else match
        for match, stack_match in zip(matches[: len(paths)], matches[len(paths) :], strict=True)
    ]


def add_images(label_files: Sequence[LabelFile], builder: DatasetBuilder) -> Iterator[ViewerImage]:
    """Add the image of each label file to `builder`, except for pages that are not selected."""
    label_paths: dict[Path, dict[int | None, Path]] = {}
    for path, _, image_path in label_files:
        image_path = image_path or path
        page = _parse_page(path, image_path)
        if page is not None and builder.page not in (None, page):
            continue
        # The builder accepts one label path for each image file, so other pages pass the first.
        paths_by_page = label_paths.setdefault(image_path, {})
        is_other_page = page is not None and not paths_by_page.keys() & {None, page}
        paths_by_page.setdefault(page, path)
        first_path = next(iter(paths_by_page.values())) if is_other_page else path
        if record := builder.add_image(image_path, first_path, page=page):
            record.label_path = path
            positions = _locate_page(image_path, builder.page) if page is None else []
            yield ViewerImage(record, read_orientation(image_path), positions)


def _is_unmatched(label_file: LabelFile) -> bool:
    return label_file.image_path == label_file.path.with_suffix(".*")


def _parse_page(label_path: Path, image_path: Path) -> int | None:
    """Return the page in the name of a label file, unless it is a part of the image's own name."""
    match = _SELECTION_SUFFIX.search(label_path.stem)
    if match and match["page"] and f"_page{match['page']}" not in image_path.stem:
        return int(match["page"])
    return None


def _locate_page(path: Path, page: int | None) -> list[PlanePosition]:
    """Return the position of each channel of a page, or an empty list if the file is no stack."""
    if page is None or (metadata := read_image_metadata(path)).page_count <= max(page, 1):
        return []
    positions = (locate_plane(path, page, [channel]) for channel in range(metadata.channel_count))
    return [position for position in positions if position]
