"""Add entries to an index one source at a time, so that an interrupted run can be resumed."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.errors import ConfigError, ImageError, ShapeError, ShapeIndexError
from keras_ese.results.instances import Instances
from retrieval.filters import encode_json
from retrieval.image_files import ImageFile, escape_undecodable, normalize_path
from retrieval.index import ShapeIndex
from retrieval.inputs import Contents, Entry
from retrieval.records import PIXEL_UNIT, Shape, Source
from retrieval.source_matching import (
    choose_source_name,
    find_source,
    format_source_name,
    identify_file,
)
from retrieval.storage.shape_batch import ShapeBatch, select_shared_fields
from retrieval.units import Scale, resolve_scale, validate_square_pixels

logger = logging.getLogger(__name__)

# Prediction files round their values, and runtimes differ in their last digits.
_POINT_TOLERANCE = 0.05
_SCORE_TOLERANCE = 1e-3


class _ReplacementError(ShapeIndexError):
    """The stored shapes of a source are protected."""


class IndexIngester:
    """A writer that adds entries to an index, and keeps what the index already has for them.

    A source keeps its fields and its pixel size unless new ones are given, and its shapes keep
    their ids unless their outlines change.

    Args:
        index: The index to add to.
        pixel_size: The side length of a pixel of every entry.
        unit: The unit of `pixel_size`, as in `ShapeIndex.add`.
        fields: Metadata to set on every shape.
        overwrite: Whether stored shapes are always replaced, even those from another model.

    Attributes:
        added_count: The number of new sources so far.
        replaced_count: The number of sources whose shapes were replaced.
        unchanged_count: The number of sources whose shapes were kept.
        shape_count: The number of shapes that were added.
        failures: The error message for each image that could not be added.

    Raises:
        ConfigError: If `pixel_size`, `unit` or `fields` is invalid.
    """

    def __init__(
        self,
        index: ShapeIndex,
        *,
        pixel_size: float | None = None,
        unit: str | None = None,
        fields: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._store, self._descriptor = index.store, index.descriptor
        self._fields = normalize_fields(fields)
        self._overwrite = overwrite
        self.added_count = self.replaced_count = self.unchanged_count = self.shape_count = 0
        self.failures: dict[str, str] = {}
        # By file name, the sources that can be recognized only by their outlines.
        self._names_without_digest = defaultdict(list)
        with self._store.write_transaction():
            self._scale = resolve_scale(pixel_size, unit, self._store.sources.list_units())
            for name, path in self._store.sources.find_paths_without_digest().items():
                self._names_without_digest[path.name].append(name)

    def add_entries(self, *inputs: Iterable[Entry]) -> None:
        """Add the entries of each input. An image that fails is recorded in `failures`."""
        missing_entries, edited_entries = [], []
        for entries in inputs:
            claimed_paths: dict[str | None, Path] = {}
            for entry in entries:
                file, source = self._find_source(entry, claimed_paths)
                if source and _has_other_content(source, file):
                    # A later entry can be the source's own image, after it was moved.
                    edited_entries.append((entry, claimed_paths))
                elif source and source.image and file and not file.state:
                    # The source can be an identical file, which a later entry names.
                    missing_entries.append((entry, claimed_paths))
                else:
                    self._add_entry(entry, file, source, claimed_paths)
        for entry, claimed_paths in missing_entries + edited_entries:
            self._add_entry(entry, *self._find_source(entry, claimed_paths), claimed_paths)

    def _find_source(
        self, entry: Entry, claimed_paths: Mapping[str | None, Path]
    ) -> tuple[ImageFile | None, Source | None]:
        """Return the file of an entry if it has a path, and its source if it is indexed."""
        table, options = self._store.sources, entry.image_options
        with self._store.read_transaction():
            if isinstance(entry.image, str):
                return None, table.get_by_name(format_source_name(entry.image, options))
            path = normalize_path(entry.image)
            file = identify_file(table, path, ImageFile(path, entry.digest, entry.file_state))
            if entry.digest not in (None, file.digest):
                file = ImageFile(path, entry.digest)
            if source := find_source(table, file, options, claimed_paths):
                return file, source
            # Format version 1 stored the path of a missing image only as the name of its source.
            source = table.get_by_name(format_source_name(entry.image.absolute(), options))
            return file, source if source and source.file is None else None

    def _add_entry(
        self,
        entry: Entry,
        file: ImageFile | None,
        source: Source | None,
        claimed_paths: dict[str | None, Path],
    ) -> None:
        try:
            name = self._write_entry(entry, file, source)
        except (ImageError, ShapeError, _ReplacementError) as error:
            message = escape_undecodable(str(error))
            logger.error("Error: %s", message)
            image_name = format_source_name(_shorten_path(entry.image), entry.image_options)
            self.failures[image_name] = message
            name = source.name if source else None
        if file and name:
            claimed_paths[name] = file.path

    def _write_entry(
        self, entry: Entry, file: ImageFile | None, source: Source | None
    ) -> str | None:
        """Add, update or replace the source of an entry, and return its name."""
        if source and not self._overwrite and _is_up_to_date(source, entry, file):
            record = self._build_record(entry, file, source, self._get_current_scale(source))
            return self._update_source(source, replace(record, stamp=source.stamp))

        shapes = self._read_shapes(source)
        is_protected = bool(shapes) and not self._overwrite
        if source and is_protected and source.model is None:
            version_1_stamp = entry.compute_version_1_stamp(source.pixel_size, shapes[0].fields)
            if source.stamp == version_1_stamp and not _has_other_content(source, file):
                record = self._build_record(entry, file, source, self._get_current_scale(source))
                return self._update_source(source, record)
        if source and is_protected and source.model and entry.model not in (None, source.model):
            raise _build_replacement_error(source, shapes, "another model")
        contents, scale = entry.read_contents(), self._choose_scale(entry, file, source)
        batch = self._build_batch(contents, scale)
        if source is None and file and (source := self._find_by_outlines(entry, file, batch)):
            shapes, scale = self._read_shapes(source), self._choose_scale(entry, file, source)
        record = self._build_record(entry, file, source, scale)
        if source and not self._overwrite and _has_same_outlines(shapes, batch):
            record = replace(record, model=entry.model or source.model)
            return self._update_source(source, record, batch.labels)
        if source and is_protected:
            _validate_replacement(source, shapes, record, contents)

        fields = select_shared_fields([shape.fields for shape in shapes]) | record.fields
        vectors = contents.vectors
        if vectors is None:
            vectors = self._descriptor.compute_vectors(batch.polygons, batch.areas, batch.encoded)
        else:
            vectors = self._descriptor.validate_vectors(vectors, len(batch.polygons))
            vectors = self._descriptor.replace_sizes(vectors, batch.areas)
        record = replace(record, fields=fields)
        batch = replace(batch, fields=[encode_json(fields) if fields else None] * len(vectors))
        with self._store.write_transaction():
            if source and source.name != record.name:
                self._store.delete_shapes([str(source.name)], [])
            self.shape_count += len(self._store.insert_shapes(record, batch, vectors))
        self.replaced_count += source is not None
        self.added_count += source is None
        return record.name

    def _read_shapes(self, source: Source | None) -> list[Shape]:
        if source is None:
            return []
        with self._store.read_transaction():
            return self._store.get_shapes(self._store.find_source_ids(str(source.name)))

    def _build_batch(self, contents: Contents, scale: Scale) -> ShapeBatch:
        return ShapeBatch.from_shapes(
            contents.shapes,
            self._descriptor.codec,
            scale.pixel_size,
            labels=contents.labels,
            scores=contents.scores,
            image_size=contents.image_size,
            drop_degenerate=isinstance(contents.shapes, Instances),
        )

    def _get_current_scale(self, source: Source) -> Scale:
        return self._scale or Scale(source.pixel_size, source.unit)

    def _choose_scale(self, entry: Entry, file: ImageFile | None, source: Source | None) -> Scale:
        if scale := self._scale or entry.scale:
            return scale
        stored_scale = Scale(source.pixel_size, source.unit) if source else Scale()
        if source and source.unit != PIXEL_UNIT and not _has_other_content(source, file):
            return stored_scale
        if file and file.state:
            validate_square_pixels(file.path, entry.image_options.get("page"))
        return entry.read_file_scale() or stored_scale

    def _find_by_outlines(self, entry: Entry, file: ImageFile, batch: ShapeBatch) -> Source | None:
        """Find a source of unknown content whose image was moved to `file`."""
        names = self._names_without_digest.get(file.path.name, [])
        for name in names:
            with self._store.read_transaction():
                source = self._store.sources.get_by_name(name)
            if (
                source
                and source.image is None
                and source.image_options == entry.image_options
                and _has_same_outlines(self._read_shapes(source), batch)
            ):
                names.remove(name)
                return source
        return None

    def _build_record(
        self, entry: Entry, file: ImageFile | None, source: Source | None, scale: Scale
    ) -> Source:
        options = entry.image_options
        name = format_source_name(entry.image, options)
        if file:
            with self._store.read_transaction():
                image = _shorten_path(entry.image)
                name = choose_source_name(self._store.sources, image, file, options, source)
            if source and source.file and not (file.state or _has_other_content(source, file)):
                # A path at which the image is missing must not replace a better one.
                file = source.file
        fields = (source.fields if source else {}) | self._fields
        pixel_size, unit = scale
        return Source(name, None, options, pixel_size, entry.stamp, unit, entry.model, fields, file)

    def _update_source(
        self, source: Source, record: Source, labels: Sequence[str | None] = ()
    ) -> str | None:
        if labels or replace(source, image=None) != record:
            with self._store.write_transaction():
                self._store.update_source(
                    source, record, self._fields, labels, self._descriptor.replace_sizes
                )
        self.unchanged_count += 1
        return record.name


def normalize_fields(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    """Convert fields that apply to every shape to JSON values, or raise `ConfigError`."""
    values = json.loads(encode_json(dict(fields or {})))
    for name, value in values.items():
        if isinstance(value, list):
            raise ConfigError(f"The field {name!r} must be a single value. Received: {value}.")
    return values


def _has_other_content(source: Source, file: ImageFile | None) -> bool:
    digests = source.file and source.file.digest, file and file.digest
    return all(digests) and digests[0] != digests[1]


def _is_up_to_date(source: Source, entry: Entry, file: ImageFile | None) -> bool:
    has_same_stamp = entry.stamp in (None, source.stamp)
    return has_same_stamp and source.model == entry.model and not _has_other_content(source, file)


def _has_same_outlines(shapes: Sequence[Shape], batch: ShapeBatch) -> bool:
    return len(shapes) == len(batch.polygons) and all(
        shape.polygon.shape == polygon.shape
        and np.allclose(shape.polygon, polygon, rtol=1e-6, atol=_POINT_TOLERANCE)
        and abs((shape.score or 0) - (score or 0)) <= _SCORE_TOLERANCE
        for shape, polygon, score in zip(shapes, batch.polygons, batch.scores, strict=True)
    )


def _validate_replacement(
    source: Source, shapes: Sequence[Shape], record: Source, contents: Contents
) -> None:
    """Allow only a model to replace its own detections, and only labels to replace labels."""
    stored_file, file = source.file, record.file
    if stored_file and file and stored_file.digest is None and stored_file.path != file.path:
        raise _build_replacement_error(source, shapes, f"the image at {stored_file.path}")
    if source.model is not None and source.model == record.model:
        return
    if any(shape.score is not None for shape in shapes):
        origin = "another model" if source.model else "a model that was not recorded"
        raise _build_replacement_error(source, shapes, origin)
    if record.model or contents.scores is not None:
        raise _build_replacement_error(source, shapes, "labels")


def _build_replacement_error(
    source: Source, shapes: Sequence[Shape], origin: str
) -> _ReplacementError:
    return _ReplacementError(
        f"{source.name}: the index has {len(shapes)} shapes from {origin}. To replace them, pass "
        "--overwrite (`overwrite=True` in Python)."
    )


def _shorten_path(path: Path | str) -> Path | str:
    """Make the path of a file under the working directory relative to that directory."""
    if isinstance(path, Path) and path.is_relative_to(Path.cwd()) and path.is_file():
        return path.relative_to(Path.cwd())
    return path
