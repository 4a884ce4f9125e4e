"""Validation of input shapes and their attributes, and their conversion to columns."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_ese.errors import ConfigError, ShapeError, ShapeIndexError
from keras_ese.results.instances import Instances
from keras_ese.shapes.boxes import is_on_border
from keras_ese.shapes.codec import Codec, Encoded, Outlines
from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_areas
from retrieval.filters import encode_json
from retrieval.image_files import escape_undecodable

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ShapeBatch:
    """Shapes to insert or to search for. Every attribute has one row for each shape.

    Attributes:
        polygons: The outlines, in pixels.
        areas: The areas in square pixels, multiplied by `pixel_size**2`.
        encoded: The model's predicted encoding if the index stores coefficients, otherwise None.
        labels: The class names.
        scores: The confidence scores.
        on_border: 1 for a shape that touches the image border, otherwise 0.
        fields: The user-defined fields, as serialized JSON objects.
        input_rows: The index of each shape in the input, from which some can have been dropped.
    """

    polygons: Polygons
    areas: np.ndarray
    encoded: Encoded | None
    labels: Sequence[str | None]
    scores: Sequence[float | None]
    on_border: np.ndarray
    fields: Sequence[str | None]
    input_rows: np.ndarray

    @classmethod
    def from_shapes(
        cls,
        shapes: Instances | Outlines,
        codec: Codec | None,
        pixel_size: float,
        *,
        labels: Any = None,
        scores: Any = None,
        fields: Mapping[str, Any] | None = None,
        image_size: tuple[int, int] | None = None,
        drop_degenerate: bool = False,
    ) -> ShapeBatch:
        """Validate shapes and their attributes, so that errors are raised before any write.

        Args:
            shapes: `Instances`, or polygons of shape `(point_count, 2)`.
            codec: The codec of the index's descriptor, if it has one.
            pixel_size: The side length of one pixel.
            labels: One label, or one for each shape. Defaults to those of the `Instances`.
            scores: One score, or one for each shape. Defaults to those of the `Instances`.
            fields: For each field name, one value or one for each shape.
            image_size: The height and width of the image. `Instances` override it.
            drop_degenerate: Whether to drop polygons with zero area instead of raising.

        Raises:
            ConfigError: If `labels`, `scores` or `fields` is invalid.
            ShapeError: If a polygon is invalid.
            ShapeIndexError: If `shapes` was predicted with a codec other than `codec`.
        """
        encoded = None
        if isinstance(shapes, Instances):
            encoded = _get_predicted_encoding(shapes, codec) if codec else None
            labels = shapes.names if labels is None else labels
            scores = shapes.scores if scores is None else scores
            image_size, shapes = shapes.image_size, shapes.polygons
        polygons = _convert_to_polygons(shapes)
        input_count, areas = len(polygons), compute_areas(polygons)
        kept_indices = np.flatnonzero(areas)
        kept_count = len(kept_indices)
        if kept_count < input_count:
            if not drop_degenerate:
                raise ShapeError(
                    f"Polygon {areas.argmin()} has no area. A polygon must enclose a region."
                )
            logger.warning("Dropped %d polygons that have no area.", input_count - kept_count)
            polygons = polygons.take(kept_indices)
            if encoded is not None:
                encoded = Encoded(*(array[kept_indices] for array in encoded))

        def build_column(name: str, values: Any) -> list[Any]:
            if not is_column(values):
                return [values] * kept_count
            if len(values) != input_count:
                raise ConfigError(
                    f"`{name}` has {len(values)} values for {input_count} shapes. Pass a single "
                    "value, or one for each shape."
                )
            return [values[index] for index in kept_indices.tolist()]

        on_border = np.zeros(kept_count, np.uint8)
        if image_size and kept_count:
            on_border[is_on_border(polygons.compute_boxes(), image_size)] = 1
        field_columns = {name: build_column(name, value) for name, value in (fields or {}).items()}
        label_column, score_column = build_column("labels", labels), build_column("scores", scores)
        return cls(
            polygons=polygons,
            areas=areas[kept_indices] * pixel_size**2,
            encoded=encoded,
            labels=[
                None if label is None else escape_undecodable(str(label)) for label in label_column
            ],
            scores=[None if score is None else float(score) for score in score_column],
            on_border=on_border,
            fields=_encode_field_rows(field_columns) if field_columns else [None] * kept_count,
            input_rows=kept_indices,
        )


def is_column(value: Any) -> bool:
    """Test whether an attribute has one value for each shape, as opposed to one for all."""
    return isinstance(value, list | tuple | range | np.ndarray)


def select_shared_fields(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the fields that have the same value in all of `rows`."""
    return {
        name: value
        for name, value in (rows[0].items() if rows else ())
        if all(name in row and row[name] == value for row in rows)
    }


def _convert_to_polygons(shapes: Outlines) -> Polygons:
    try:
        return Polygons.from_arrays(shapes)
    except ShapeError:  # A subclass of ValueError that already names the polygon.
        raise
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"`shapes` must be Instances or a list of arrays of shape (point_count, 2): {error}"
        ) from error


def _encode_field_rows(columns: dict[str, list[Any]]) -> list[str]:
    rows = zip(*columns.values(), strict=True)
    return [encode_json(dict(zip(columns, row, strict=True))) for row in rows]


def _get_predicted_encoding(instances: Instances, codec: Codec) -> Encoded:
    if instances.codec != codec:
        raise ShapeIndexError(
            f"This index stores coefficients of codec {codec.fingerprint}, but the instances have "
            f"codec {instances.codec.fingerprint}. Pass `instances.polygons` to re-encode them."
        )
    encoded = Encoded(instances.centers, instances.scales, instances.coefficients)
    if not all(np.isfinite(array).all() for array in encoded):
        raise ShapeError("An instance has a center, scale or coefficient that is NaN or infinite.")
    return encoded
