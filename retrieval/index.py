"""`ShapeIndex`, the public interface for storing and searching shapes."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from os.path import isfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_ese.errors import ConfigError, ShapeIndexError
from keras_ese.results.instances import Instances
from keras_ese.shapes.codec import Codec, Outlines
from retrieval.descriptors.contours import find_smallest_polygon_at
from retrieval.descriptors.descriptor import Descriptor
from retrieval.filters import Filter
from retrieval.image_files import build_image_options
from retrieval.plotting import Matches
from retrieval.records import Shape, Source
from retrieval.search.ann_index import AnnIndex, uses_exact_search
from retrieval.search.outliers import find_outliers
from retrieval.search.queries import Query
from retrieval.search.requests import compile_filter, run_queries
from retrieval.search.searcher import Searcher
from retrieval.source_matching import (
    identify_file,
    resolve_source_name,
)
from retrieval.storage.shape_batch import ShapeBatch, is_column
from retrieval.storage.shape_store import ShapeStore
from retrieval.units import Scale, read_scale, resolve_scale, validate_square_pixels

type StrPath = str | PathLike

_NO_FILTER = Filter()


class ShapeIndex:
    """A persistent collection of polygons that can be searched by shape similarity.

    Threads may share one instance, and several processes may open one directory. An existing index
    keeps the `descriptor`, `codec` and `sensitive_to` that it was created with.

    Args:
        path: The index directory.
        descriptor: `"invariant"` (the default for a new index) ignores position, size, rotation
            and mirroring. `"coefficients"` uses a model's shape coefficients, and ignores only
            position and size.
        codec: The model's codec. It is required to create a `"coefficients"` index.
        sensitive_to: Which of `"size"`, `"rotation"` and `"mirroring"` affect the distance.
        create: Whether to create the index if it does not exist.

    Attributes:
        path: The absolute path of the index directory.
        descriptor: The `Descriptor` that computes the vectors.
        store: The storage layer, for the other modules of this package.

    Raises:
        ConfigError: If an option is invalid.
        ShapeIndexError: If `path` cannot be opened, or was created with different options.

    Example:
        ```python
        with ShapeIndex("leaves.index") as index:
            instances = model.segment("photo.jpg")
            index.add(instances)
            for match in index.search(instances[0], k=5):
                print(match.id, match.source, match.distance)
        ```
    """

    def __init__(
        self,
        path: StrPath,
        descriptor: str | None = None,
        codec: Codec | None = None,
        *,
        sensitive_to: str | Iterable[str] | None = None,
        create: bool = True,
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        options = (sensitive_to,) if isinstance(sensitive_to, str) else tuple(sensitive_to or ())

        def build_settings() -> dict[str, Any]:
            new_descriptor = Descriptor.from_options(descriptor or "invariant", options, codec)
            return {"descriptor": new_descriptor.get_config()}

        self.store = ShapeStore(self.path, build_settings if create else None)
        self._ann_index = AnnIndex(self.store)
        self.descriptor = stored = Descriptor.from_config(self.store.settings["descriptor"])
        try:
            options = stored.sensitive_to if sensitive_to is None else options
            requested = Descriptor.from_options(
                descriptor or stored.name, options, codec or stored.codec
            )
            if requested != stored:
                raise ShapeIndexError(
                    f"{self.path} holds {stored}. Received: {requested}. Omit `descriptor`, "
                    "`codec` and `sensitive_to`, or create a new index."
                )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None:  # Do not delay the exception by updating the FAISS file.
            self.store.is_modified = False
        self.close()

    def __len__(self) -> int:
        with self.store.read_transaction():
            return self.store.get_latest_commit().size

    def __repr__(self) -> str:
        return f"ShapeIndex({str(self.path)!r}, {self.descriptor})"

    def close(self) -> None:
        """Close the index. A writer first updates the FAISS file, so that readers start faster."""
        is_modified, self.store.is_modified = self.store.is_modified, False
        try:
            if is_modified and not uses_exact_search(len(self)):
                with self._ann_index.synchronized_transaction():
                    pass
        finally:
            self.store.close()
            self._ann_index = AnnIndex(self.store)  # Release the memory of the FAISS index.

    def add(
        self,
        shapes: Instances | Outlines,
        source: StrPath | None = None,
        *,
        labels: str | Sequence[str] | None = None,
        scores: float | Sequence[float] | None = None,
        fields: Mapping[str, Any] | None = None,
        pixel_size: float | None = None,
        unit: str | None = None,
        image: StrPath | None = None,
        image_size: tuple[int, int] | None = None,
        image_options: Mapping[str, Any] | None = None,
        stamp: str | None = None,
        vectors: np.ndarray | None = None,
    ) -> list[int]:
        """Add shapes in one transaction, which is on disk when the method returns.

        Args:
            shapes: A model's `Instances`, or a list of `(point_count, 2)` polygons in pixels.
            source: The name of the shapes' origin. Any previous shapes of this source are
                replaced. Defaults to the file of the `Instances`; with no name, none are replaced.
            labels: One label, or one for each shape. Defaults to those of the `Instances`.
            scores: One score, or one for each shape. Defaults to those of the `Instances`.
            fields: User-defined fields: for each name, one value or a list with one for each shape.
            pixel_size: The side length of one pixel. Defaults to the calibration of `image`.
            unit: The unit of `pixel_size`. Defaults to the one that the calibrated sources share.
            image: The image file for plots. Defaults to the file of the `Instances`, or `source`.
            image_size: The image's height and width, to compute `on_border` for plain polygons.
            image_options: The `page` and `channels` to read from `image`. Defaults to those of
                the `Instances`.
            stamp: Any string, such as a fingerprint of the inputs. It is kept as `Source.stamp`.
            vectors: `(count, dimensions)` vectors that `self.descriptor` has already computed.

        Returns:
            The ids of the new shapes. Detected instances with zero area are dropped, and have none.

        Raises:
            ConfigError: If `labels`, `scores`, `fields`, `pixel_size` or `vectors` is invalid.
            ImageError: If `image` declares pixels that are not square, and `pixel_size` is None.
            ShapeError: If a polygon is malformed or has zero area.
            ShapeIndexError: If the write fails, or `shapes` has a different codec than the index.
        """
        instances_path = shapes.source if isinstance(shapes, Instances) else None
        image = image or instances_path or source
        image_path = Path(image) if image and isfile(image) else None
        if image_options is None and isinstance(shapes, Instances):
            image_options = {"page": shapes.page, "channels": shapes.channels}
        page, channels = map((image_options or {}).get, ("page", "channels"))
        options = build_image_options(image_path, page, channels)
        with self.store.read_transaction():
            scale = resolve_scale(pixel_size, unit, self.list_units())
            file = identify_file(self.store.sources, image_path) if image_path else None
        if scale is None:
            validate_square_pixels(image_path, page)
        pixel_size, unit = scale or read_scale(image_path, page) or Scale()
        batch = ShapeBatch.from_shapes(
            shapes,
            self.descriptor.codec,
            pixel_size,
            labels=labels,
            scores=scores,
            fields=fields,
            image_size=image_size,
            drop_degenerate=isinstance(shapes, Instances),
        )
        if vectors is None:
            vectors = self.descriptor.compute_vectors(batch.polygons, batch.areas, batch.encoded)
        else:
            vectors = self.descriptor.validate_vectors(vectors, len(shapes))[batch.input_rows]
        shared = {name: value for name, value in (fields or {}).items() if not is_column(value)}
        with self.store.write_transaction():
            if source is None and instances_path:
                source = self.name_for(instances_path, page, channels)
            name = None if source is None else fspath(source)
            record = Source(name, image_path, options, pixel_size, stamp, unit, None, shared, file)
            return list(self.store.insert_shapes(record, batch, vectors))

    def remove(self, source: StrPath | Iterable[StrPath] = (), *, ids: Iterable[int] = ()) -> int:
        """Remove sources or individual shapes. Unknown names and ids are ignored.

        Args:
            source: One or more source names, whose shapes are all removed.
            ids: The ids of individual shapes.

        Returns:
            The number of removed shapes.
        """
        names = [source] if isinstance(source, str | PathLike) else source
        with self.store.write_transaction():
            return self.store.delete_shapes([fspath(name) for name in names], list(ids))

    def search(
        self,
        query: Query,
        k: int = 10,
        *,
        where: Filter = _NO_FILTER,
        rerank: bool = False,
        max_distance: float = np.inf,
        pixel_size: float | None = None,
        unit: str | None = None,
    ) -> Matches:
        """Find the stored shapes that are most similar to a query.

        Args:
            query: A `(point_count, 2)` polygon, one detected instance (`instances[0]`), a stored
                `Shape` or its id, a Boolean mask, or the path of a silhouette image.
            k: The maximum number of matches, up to 20,000.
            where: The filter that the matches must satisfy.
            rerank: Whether to re-rank the nearest 500 shapes by graph diffusion and alignment,
                which is slower and more accurate. It changes the scale of the distances.
            max_distance: The maximum distance of a match.
            pixel_size: The pixel size of the query's image. Defaults to its calibration. A stored
                shape uses its own.
            unit: The unit of `pixel_size`, as in `add`.

        Returns:
            Up to `k` matches, nearest first. A stored query is its own first match.

        Raises:
            ConfigError: If `k`, `max_distance` or `pixel_size` is out of range, or if sizes in
                different units would be compared.
            ShapeError: If `query` is not exactly one valid shape.
            ShapeIndexError: If `query` is an unknown id, or has a different codec than the index.
        """
        options: dict[str, Any] = {"where": where, "rerank": rerank, "max_distance": max_distance}
        return self.search_many([query], k, pixel_size=pixel_size, unit=unit, **options)[0]

    def search_many(
        self,
        queries: Instances | Iterable[Query],
        k: int = 10,
        *,
        where: Filter = _NO_FILTER,
        rerank: bool = False,
        max_distance: float = np.inf,
        pixel_size: float | None = None,
        unit: str | None = None,
    ) -> list[Matches]:
        """Run `search` for several queries, on one snapshot of the index.

        Args:
            queries: An iterable of queries, or `Instances` to search for each instance.
            k: The maximum number of matches for each query.
            where: The filter that the matches must satisfy.
            rerank: Whether to re-rank, as in `search`.
            max_distance: The maximum distance of a match.
            pixel_size: The pixel size of the queries' images, as in `search`.
            unit: The unit of `pixel_size`.

        Returns:
            The matches of each query, in the order of `queries`.
        """
        searcher = Searcher(
            self.store, self._ann_index, self.descriptor, k, None, rerank, max_distance
        )
        with self._ann_index.synchronized_transaction():
            scale = resolve_scale(pixel_size, unit, self.list_units())
            results = run_queries(searcher, queries, where, scale, self.get)
            return [Matches(matches, polygon) for matches, polygon in results]

    def get(self, id: int) -> Shape:
        """Return the stored shape with the given `id`, or raise `ShapeIndexError`."""
        with self.store.read_transaction():
            shapes = self.store.get_shapes([id])
        if not shapes:
            raise ShapeIndexError(f"{self.path} has no shape with id {id}.")
        return shapes[0]

    def shapes(self, where: Filter = _NO_FILTER, count: int | None = None) -> list[Shape]:
        """List stored shapes in order of id.

        Args:
            where: The filter that the shapes must satisfy.
            count: The maximum number of shapes, or None for no limit.
        """
        with self.store.read_transaction():
            return self.store.get_shapes(
                self.store.find_ids(compile_filter(self.store, where))[:count]
            )

    def at(self, source: StrPath, x: float, y: float) -> Shape:
        """Return the smallest stored shape that contains a point.

        Args:
            source: The name of the source.
            x: The horizontal coordinate, in image pixels.
            y: The vertical coordinate, in image pixels.

        Raises:
            ShapeIndexError: If the index has no shapes from `source`.
            ShapeError: If no shape contains the point.
        """
        shapes = self.shapes(Filter(source=source))
        if not shapes:
            raise ShapeIndexError(f"{self.path} has no shapes from the source {source}.")
        return shapes[find_smallest_polygon_at([shape.polygon for shape in shapes], x, y)]

    def list_sources(self, containing: str = "", start: int = 0, count: int = -1) -> list[Source]:
        """List the named sources in order of name.

        Args:
            containing: A substring that each name must contain, ignoring ASCII case.
            start: The number of matching sources to skip.
            count: The maximum number of sources, or -1 for no limit.
        """
        with self.store.read_transaction():
            return self.store.sources.find_by_substring(containing, offset=start, limit=count)

    def list_units(self) -> list[str]:
        """List the distinct units of the sources' pixel sizes."""
        with self.store.read_transaction():
            return self.store.sources.list_units()

    def get_source(self, name: StrPath) -> Source | None:
        """Return the source with the given `name`, or None if there is none."""
        with self.store.read_transaction():
            return self.store.sources.get_by_name(fspath(name))

    def name_for(
        self, image: StrPath, page: int | None = None, channels: Sequence[int] | None = None
    ) -> str:
        """Return the source name of an image file, which is recognized by its content.

        Args:
            image: Any relative or absolute path of the file.
            page: The page of a multi-page image. Each page is a separate source.
            channels: The selected channels. Each selection is a separate source.

        Returns:
            The stored name if the image is indexed. Otherwise `image` as given, or its absolute
            path if another file has that name, followed by the page and channels in brackets.
        """
        options = build_image_options(Path(image), page, channels)
        with self.store.read_transaction():
            return resolve_source_name(self.store.sources, image, options)

    def outliers(self, k: int = 10, *, where: Filter = _NO_FILTER) -> list[tuple[Shape, float]]:
        """Find the shapes with the highest mean distance to their five nearest neighbors.

        Args:
            k: The maximum number of outliers.
            where: The filter that both the outliers and their neighbors must satisfy.

        Returns:
            `(shape, mean_distance)` pairs, in order of decreasing distance.

        Raises:
            ConfigError: If `k` is less than 1.
        """
        if k < 1:
            raise ConfigError(f"`k` must be a positive integer. Received: k={k}.")
        with self._ann_index.synchronized_transaction():
            condition = compile_filter(self.store, where, "size" in self.descriptor.sensitive_to)
            ids, distances = find_outliers(self.store, self._ann_index, k, condition)
            return list(zip(self.store.get_shapes(ids), distances.tolist(), strict=True))

    def vectors(self, where: Filter = _NO_FILTER) -> tuple[np.ndarray, np.ndarray]:
        """Return the descriptor vectors, for example for clustering.

        Args:
            where: The filter that the shapes must satisfy.

        Returns:
            The `(count,)` ids in ascending order, and their `(count, dimensions)` float32 vectors.
        """
        with self.store.read_transaction():
            condition = compile_filter(self.store, where, "size" in self.descriptor.sensitive_to)
            return self.store.get_vectors(self.store.find_ids(condition))

    def info(self) -> dict[str, Any]:
        """Summarize the settings, and the counts of shapes, sources and labels, as JSON values."""
        codec = self.descriptor.codec
        with self.store.read_transaction():
            return {
                "path": str(self.path),
                "format_version": self.store.get_format_version(),
                "shapes": len(self),
                "sources": self.store.sources.count_named(),
                "descriptor": self.descriptor.name,
                "sensitive_to": list(self.descriptor.sensitive_to),
                "codec": codec.fingerprint if codec else None,
                "search": "exact" if uses_exact_search(len(self)) else "compressed",
                "units": self.list_units(),
                "labels": self.store.count_shapes_by_label(),
            }
