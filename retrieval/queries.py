"""Resolve a query given as text, such as an id or a path, into shapes to search for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keras_ese.errors import ShapeError, ShapeIndexError
from retrieval.descriptors.contours import find_smallest_polygon_at
from retrieval.descriptors.silhouettes import outline_of, read_silhouette
from retrieval.filters import Filter
from retrieval.image_files import build_image_options, escape_undecodable
from retrieval.index import ShapeIndex
from retrieval.records import Shape, Source
from retrieval.source_matching import find_sources_of_file
from retrieval.units import Scale, read_scale

if TYPE_CHECKING:
    from keras_ese.inference.predictor import Predictor


class NamedQuery(NamedTuple):
    """A stored shape or an `(n, 2)` polygon, its description, and its image and calibration."""

    name: str
    shape: Shape | np.ndarray
    image: np.ndarray | str | None = None
    scale: Scale | None = None


def resolve_query(
    text: str,
    index: ShapeIndex,
    model: Predictor | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
) -> list[NamedQuery]:
    """Return the shapes that `text` refers to.

    Args:
        text: A stored id, a polygon as JSON, or the path of a JSON polygon, a mask or an image.
        index: The index in which ids and indexed images are looked up.
        model: If given, it detects the instances of an image.
        page: The page to read from a stack.
        channels: The channels to read.

    Raises:
        ShapeError: `text` is not a valid polygon, or its image contains no instance.
    """
    if text.isdecimal():
        return [NamedQuery(f"id {text}", index.get(int(text)))]
    if text.startswith("[[") or text.lower().endswith(".json"):
        try:
            points = json.loads(text if text.startswith("[[") else Path(text).read_bytes())
            return [NamedQuery(text, np.array(points, float))]
        except (TypeError, ValueError) as error:
            raise ShapeError(
                f"{text} is not a polygon, such as [[0, 0], [9, 0], [0, 9]]."
            ) from error
    name = escape_undecodable(text)
    if model:
        instances = model.segment(text, page=page, channels=channels)
        pixels, scale = instances.read_pixels(), read_scale(text, page)
        queries = [
            NamedQuery(f"{name}, object {row}", polygon, pixels, scale)
            for row, polygon in enumerate(instances.filter(min_area=1e-3).polygons)
        ]
    elif source := _select_source(index, text, page, channels):
        shapes = index.shapes(Filter(source=source.name))
        queries = [NamedQuery(f"{name}, id {shape.id}", shape) for shape in shapes]
    else:
        try:
            polygon = outline_of(read_silhouette(text))
            queries = [NamedQuery(name, polygon, text, read_scale(text, None))]
        except ShapeError as error:
            raise ShapeError(f"{error} For a photo that is not indexed, give --model.") from error
    if not queries:
        raise ShapeError(f"{text} has no objects to search for.")
    return queries


def select_query_at(queries: Sequence[NamedQuery], x: float, y: float) -> NamedQuery:
    """Return the smallest of `queries` that contains the point, which is in image pixels."""
    shapes = [query.shape for query in queries]
    polygons = [shape.polygon if isinstance(shape, Shape) else shape for shape in shapes]
    return queries[find_smallest_polygon_at(polygons, x, y)]


def resolve_source_names(index: ShapeIndex, texts: Sequence[str]) -> list[str]:
    """Return the names of the sources that `texts` name, directly or by an image path.

    A path stands for every indexed page and channel selection of its file.

    Raises:
        ShapeIndexError: The index has no source for one of `texts`.
    """
    names = []
    for text in texts:
        if not (sources := _find_sources(index, text)):
            raise ShapeIndexError(f"{index.path} has no source {text}.")
        names += [str(source.name) for source in sources]
    return names


def _find_sources(index: ShapeIndex, text: str) -> list[Source]:
    with index.store.read_transaction():
        sources = find_sources_of_file(index.store.sources, text)
    named_source = index.get_source(text)
    # A file that is not indexed must not stand for another image that has its path as a name.
    if sources or named_source is None or (named_source.file and Path(text).is_file()):
        return sources
    return [named_source]


def _select_source(
    index: ShapeIndex, text: str, page: int | None, channels: Sequence[int] | None
) -> Source | None:
    """Select the one source of an image that has `page` and `channels`, if they are given."""
    options = build_image_options(Path(text), page, channels)
    sources = [
        source
        for source in _find_sources(index, text)
        if options.items() <= source.image_options.items()
    ]
    sources = [source for source in sources if source.image_options == options] or sources
    if len(sources) > 1:
        raise ShapeIndexError(
            f"{text} has {len(sources)} sources, such as {sources[0].name}. Select one with "
            "--page or --channel."
        )
    return sources[0] if sources else None
