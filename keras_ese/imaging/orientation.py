"""The EXIF orientation tag, which specifies how stored pixels are flipped and rotated."""

from typing import NamedTuple

import numpy as np


class Orientation(NamedTuple):
    """The transform that makes stored pixels upright: a transposition, followed by flips."""

    transpose: bool = False
    flip_y: bool = False
    flip_x: bool = False

    @classmethod
    def from_exif_tag(cls, value: int) -> Orientation:
        """Look up a value of the orientation tag. Unknown values are treated as upright."""
        return _ORIENTATION_BY_TAG_VALUE.get(value, cls())

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return an upright view of pixels of shape `(height, width, ...)`."""
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]

    def transform_size(self, height: int, width: int) -> tuple[int, int]:
        """Convert the stored height and width to those of the upright image."""
        return (width, height) if self.transpose else (height, width)


_ORIENTATION_BY_TAG_VALUE = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_y=True, flip_x=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_y=True, flip_x=True),
    8: Orientation(transpose=True, flip_y=True),
}
