"""The records that an index returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from retrieval.image_files import ImageFile, escape_undecodable

PIXEL_UNIT = "px"
# The unit of a pixel size that was given without one.
UNNAMED_UNIT = "unit"


@dataclass(frozen=True)
class Source:
    """An image, or any other named group of shapes.

    Attributes:
        name: The unique name of the source, or None for shapes that were added without one.
        image: The path of the image file, or None if no file is known to have its content.
        image_options: The `page` and `channels` to read from `image`, if they were given.
        pixel_size: The side length of one pixel, in `unit`.
        stamp: A fingerprint of the inputs that produced the shapes, to detect changed inputs.
        unit: The unit of `pixel_size`.
        model: The fingerprint of the model that detected the shapes, if it is known.
        fields: The user-defined fields that were given for the whole source.
        file: The path and the digest that the image file had when it was last added.
    """

    name: str | None
    image: Path | None
    image_options: dict[str, Any]
    pixel_size: float
    stamp: str | None
    unit: str
    model: str | None
    fields: dict[str, Any]
    file: ImageFile | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class Shape:
    """A shape that is stored in an index.

    Attributes:
        id: The identifier, which never changes and is never reused.
        source: The name of the shape's source, or None.
        label: The class name, or None.
        score: The confidence score, or None.
        area: The area in the square of `unit`.
        unit: The unit of `pixel_size`, such as `"um"`, or `"px"` without a calibration.
        on_border: Whether the shape touches the image border. False if the image size is unknown.
        fields: The user-defined fields.
        polygon: The `(point_count, 2)` float32 `x, y` vertices, in image pixels.
        image: The path of the source's image file, or None.
        image_options: The `page` and `channels` to read from `image`, if they were given.
        pixel_size: The side length of one pixel of the source.
    """

    id: int
    source: str | None
    label: str | None
    score: float | None
    area: float
    unit: str
    on_border: bool
    fields: dict[str, Any]
    polygon: np.ndarray = field(repr=False)
    image: Path | None = field(repr=False)
    image_options: dict[str, Any] = field(repr=False)
    pixel_size: float = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return all attributes as a JSON-serializable dictionary."""
        polygon = self.polygon.astype(float).round(4).tolist()
        image = escape_undecodable(self.image) if self.image else None
        return {**vars(self), "polygon": polygon, "image": image}


@dataclass(frozen=True, eq=False)
class Match(Shape):
    """A search result: a stored shape, and its relation to the query.

    To superimpose the query on the match, flip the query horizontally if `mirrored`, rotate it by
    `angle`, and scale it by `size_ratio`.

    Attributes:
        distance: The distance to the query, where 0 is an identical shape. Its scale depends on
            the descriptor and on `rerank`.
        angle: The clockwise rotation in degrees, from -180 to 180, with the y axis pointing down.
        mirrored: Whether the horizontally flipped query fits the match better.
        size_ratio: The square root of the match's area divided by the query's area, or None if
            they have different units.
    """

    distance: float
    angle: float
    mirrored: bool
    size_ratio: float | None
