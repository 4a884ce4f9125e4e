"""The execution of queries and filters, with the checks of their units."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from keras_ese.errors import ShapeError
from keras_ese.results.instances import Instances
from retrieval.filters import Filter
from retrieval.records import Match, Shape
from retrieval.search.queries import Query, build_query_batch, find_query_scale
from retrieval.search.searcher import Searcher
from retrieval.storage.conditions import Condition, build_condition
from retrieval.storage.shape_store import ShapeStore
from retrieval.units import Scale, restrict_to_unit, validate_comparable


def compile_filter(
    store: ShapeStore, where: Filter, compares_sizes: bool = False
) -> Condition | None:
    """Convert a filter to SQL after `validate_comparable`. Call this inside a transaction."""
    validate_comparable(where, store.sources.list_units(), compares_sizes)
    return build_condition(where, store.sources.get_unit_expression())


def run_queries(
    searcher: Searcher,
    queries: Instances | Iterable[Query],
    where: Filter,
    given_scale: Scale | None,
    get_shape: Callable[[int], Shape],
) -> Iterator[tuple[list[Match], np.ndarray]]:
    """Yield the matches and the polygon of each query. Consume this inside a transaction.

    Args:
        searcher: The search options. Its condition is replaced.
        queries: The argument of `ShapeIndex.search_many`.
        where: The filter that the matches must satisfy.
        given_scale: The scale of the queries, if the caller gave one.
        get_shape: Returns the stored shape for a query that is an id.

    Raises:
        ShapeError: If an item of `queries` is not exactly one valid shape.
    """
    descriptor, units = searcher.descriptor, searcher.store.sources.list_units()
    for item in [queries] if isinstance(queries, Instances) else queries:
        query = get_shape(int(item)) if isinstance(item, int | np.integer) else item
        scale, query_filter = find_query_scale(query, given_scale, units), where
        if "size" in descriptor.sensitive_to:
            query_filter = restrict_to_unit(where, scale.unit, units)
        searcher = replace(searcher, condition=compile_filter(searcher.store, query_filter))
        batch = build_query_batch(query, descriptor.codec, scale.pixel_size)
        if not isinstance(queries, Instances) and len(batch.polygons) != 1:
            raise ShapeError(
                "`query` must be one object, such as `instances[0]`. Received "
                f"{len(batch.polygons)} objects. Use `search_many` for several."
            )
        vectors = descriptor.compute_vectors(batch.polygons, batch.areas, batch.encoded)
        rows = zip(batch.polygons, batch.areas, vectors.astype(np.float32), strict=True)
        for polygon, area, vector in rows:
            yield searcher.find_matches(polygon, area, scale.unit, vector), polygon
