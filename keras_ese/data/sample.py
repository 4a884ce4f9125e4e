"""One image of a dataset, with its instance annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from keras_ese.data.region_operations import partition_into_polygons
from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import read_image
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.regions import Region, region_to_polygons, region_to_rle

# The label of an ignore region: a crowd region that applies to every class.
IGNORE_LABEL = -1


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """An image and its annotated instances. The pixels are decoded on demand, by `image`.

    Attributes:
        path: The path of the image file. For a missing or in-memory image, it is only a name.
        height: The height of the image, in pixels.
        width: The width of the image, in pixels.
        image_id: The ID in the annotation file, or else the 1-based index in the dataset.
        labels: `(instance_count,)` int32 indices into the dataset's `class_names`, or -1 for an
            ignore region, which is a crowd region of all classes.
        crowd: `(instance_count,)` Boolean array. It is true for a crowd region, which covers many
            objects and is ignored by the loss and by average precision.
        regions: The annotation of each instance in its original form: polygons or an RLE mask.
        content: The pixels or encoded bytes of an image that has no file.
        page: The page to read if the image file is a stack.
        channels: The indices of the channels to read.
    """

    path: Path
    height: int
    width: int
    image_id: int | str
    labels: np.ndarray
    crowd: np.ndarray
    regions: Sequence[Region]
    content: np.ndarray | bytes | None = None
    page: int | None = None
    channels: Sequence[int] | None = None

    def __repr__(self) -> str:
        return f"Sample({self.path}, {self.width} x {self.height} px, {len(self.labels)} objects)"

    def image(self) -> np.ndarray:
        """Decode the image. The result is not cached.

        Returns:
            An array of shape `(height, width, channels)`, with the dtype that `read_image` returns.

        Raises:
            ImageError: If the image cannot be read, or its size is not `height` by `width`.
        """
        source = self.path if self.content is None else self.content
        pixels = read_image(source, self.page, self.channels)
        self.validate_size(pixels)
        return pixels

    def validate_size(self, pixels: np.ndarray) -> None:
        """Raise `ImageError` unless the decoded `pixels` have the size of the annotations."""
        if pixels.shape[:2] != (self.height, self.width):
            mismatch = describe_size_mismatch((self.height, self.width), pixels.shape[:2])
            raise ImageError(f"{mismatch}.", self.path)

    def rles(self) -> list[Rle]:
        """Encode the ground-truth masks, including their holes and disconnected pieces.

        Returns:
            One COCO run-length encoding (RLE) per instance, in the format of pycocotools.
        """
        return [dict(region_to_rle(region, self.height, self.width)) for region in self.regions]

    def pieces(self) -> list[list[np.ndarray]]:
        """Compute the outer contour of each connected piece, clipped to the image.

        The mask of an ignore region is partitioned so that its holes, which are labeled, stay out.

        Returns:
            For each instance, a list of `(point_count, 2)` arrays of `x, y` pixel coordinates.
            The result is cached, so callers must not modify it.
        """
        return self._pieces

    @cached_property
    def _pieces(self) -> list[list[np.ndarray]]:
        return [
            partition_into_polygons(region)
            if label == IGNORE_LABEL and isinstance(region, dict)
            else region_to_polygons(region, self.height, self.width)
            for region, label in zip(self.regions, self.labels, strict=True)
        ]


def describe_size_mismatch(label_size: tuple[int, ...], image_size: tuple[int, ...]) -> str:
    """Describe how the `(height, width)` of the labels differs from that of their image."""
    description = (
        f"the labels are for {label_size[1]} x {label_size[0]} px, "
        f"but the image is {image_size[1]} x {image_size[0]} px"
    )
    if label_size == image_size[::-1]:
        description += "; one of them ignores the EXIF orientation"
    return description
