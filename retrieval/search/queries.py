"""Conversion of the supported query types to polygons."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from keras_ese.results.instances import Instances
from keras_ese.shapes.codec import Codec
from retrieval.descriptors.silhouettes import outline_of, read_silhouette
from retrieval.records import PIXEL_UNIT, Shape
from retrieval.storage.shape_batch import ShapeBatch
from retrieval.units import Scale, read_scale

type Query = np.ndarray | Instances | Shape | int | str | PathLike | Sequence[Sequence[float]]


def find_query_scale(query: Query, scale: Scale | None, stored_units: Sequence[str]) -> Scale:
    """Return the pixel size of a query, and its unit.

    Args:
        query: Any `Query` except an id. A `Shape` has its own scale.
        scale: The scale that the caller gave. The default is the calibration of the query's file.
        stored_units: The units of the index. If all are pixels, the calibration is ignored.
    """
    if isinstance(query, Shape):
        return Scale(query.pixel_size, query.unit)
    if scale is None and any(unit != PIXEL_UNIT for unit in stored_units):
        if isinstance(query, Instances):
            scale = read_scale(query.source or query.image, query.page)
        elif isinstance(query, str | PathLike):
            scale = read_scale(query, None)
    return scale or Scale()


def build_query_batch(query: Any, codec: Codec | None, pixel_size: float) -> ShapeBatch:
    """Convert a query to validated polygons.

    Args:
        query: Any `Query` except an id, which the caller resolves to a `Shape`.
        codec: The codec of the index's descriptor, if it has one.
        pixel_size: The pixel size of the query's image.

    Returns:
        A batch with one row, or with one row for each instance of `Instances`.

    Raises:
        ShapeError: If `query` is not a valid shape.
    """
    if isinstance(query, Shape):
        query = query.polygon
    elif isinstance(query, str | PathLike):
        query = outline_of(read_silhouette(query))
    elif isinstance(query, np.ndarray) and query.dtype == bool:
        query = outline_of(query)
    shapes = query if isinstance(query, Instances) else [query]
    return ShapeBatch.from_shapes(shapes, codec, pixel_size)
