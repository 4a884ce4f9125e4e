"""The mutable form of a sample, while its annotation file is read."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

from keras_ese.data.region_operations import find_duplicate_masks
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.regions import Region, region_to_rle


@dataclass(slots=True)
class ImageRecord:
    """An image and the instances that have been added to it.

    Attributes:
        path: The path of the image file, which may not exist.
        label_path: The path of the file that annotates the image.
        size: The height and width of the image, in pixels.
        image_id: The ID in the annotation file, if the format has IDs.
        content: The encoded image, if the annotation file embeds it.
        page: The page of the image file that the instances are on, if one is selected.
        class_keys: The class key of each instance.
        crowd_flags: Whether each instance is a crowd region.
        regions: The region of each instance. It is empty while the instance has no valid shape.
    """

    path: Path
    label_path: Path
    size: tuple[int, int]
    image_id: int | str | None
    content: bytes | None
    page: int | None = None
    class_keys: list[Hashable] = field(default_factory=list)
    crowd_flags: list[bool] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def merge_duplicate(self, other: ImageRecord) -> None:
        """Add the instances of another record of this image, except those that this one has."""
        own_indices, own_rles = self._rasterize_regions()
        other_indices, other_rles = other._rasterize_regions()
        duplicate_matrix = find_duplicate_masks(other_rles, own_rles)
        for index, is_duplicate in zip(other_indices, duplicate_matrix, strict=True):
            overlapping_keys = {self.class_keys[own] for own in compress(own_indices, is_duplicate)}
            if other.class_keys[index] not in overlapping_keys:
                self.class_keys.append(other.class_keys[index])
                self.crowd_flags.append(other.crowd_flags[index])
                self.regions.append(other.regions[index])

    def _rasterize_regions(self) -> tuple[list[int], list[Rle]]:
        """Return the indices and the masks of the instances that have a valid shape."""
        indices = [index for index, region in enumerate(self.regions) if region]
        return indices, [region_to_rle(self.regions[index], *self.size) for index in indices]
