"""The queries that read and write the shapes and commits of an index."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import repeat
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_areas
from retrieval.filters import encode_json
from retrieval.image_files import escape_undecodable
from retrieval.records import Shape, Source
from retrieval.storage.conditions import Condition
from retrieval.storage.database import Database, SettingsFactory
from retrieval.storage.shape_batch import ShapeBatch
from retrieval.storage.source_table import SourceTable

type ShapeIds = Sequence[int] | np.ndarray

# This join preserves the order of the ids, and is faster than an IN clause.
_FROM_IDS = "FROM json_each(?) AS requested CROSS JOIN {table} ON {table}.id = requested.value"
_FETCH_ROW_COUNT = 50_000


class Commit(NamedTuple):
    """The state of an index after one write transaction.

    Attributes:
        number: The sequence number of the commit.
        token: A random value that distinguishes commits with equal numbers in diverged copies.
        last_id: The highest shape id ever assigned.
        size: The number of stored shapes.
    """

    number: int
    token: int
    last_id: int
    size: int


class ShapeStore:
    """The persistent storage of an index.

    Call the `get_*`, `find_*`, `count_*`, `has_*` and `iterate_*` methods inside
    `read_transaction`, and the others inside `write_transaction`.

    Args:
        directory: The absolute path of the index directory.
        build_settings: A function that returns the settings of a new index. If None, the index
            must exist.

    Attributes:
        sources: The table of sources.
        is_modified: Whether this instance has inserted a commit.

    Raises:
        ShapeIndexError: If `directory` is not an index that this release can open or create.
    """

    def __init__(self, directory: Path, build_settings: SettingsFactory | None) -> None:
        self.directory = directory
        self._database = Database(directory, build_settings)
        self.sources = SourceTable(self._database)
        self.is_modified = False

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that were stored when the index was created."""
        return self._database.settings

    @property
    def lock(self) -> RLock:
        """The reentrant lock that each transaction holds."""
        return self._database.lock

    def read_transaction(self) -> AbstractContextManager[None]:
        """Open a transaction that reads one snapshot, or join this thread's open transaction."""
        return self._database.read_transaction()

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """Open a transaction that is committed atomically and durably when the block ends.

        It starts by migrating an index of an earlier format version.
        """
        with self._database.write_transaction():
            self.sources.migrate()
            yield

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def get_format_version(self) -> int:
        """Return the version of the stored format, which the first write upgrades."""
        return self._database.get_format_version()

    def get_latest_commit(self) -> Commit:
        """Return the state of the index in the current transaction."""
        cursor = self._database.execute("SELECT * FROM commits ORDER BY number DESC LIMIT 1")
        return Commit(*cursor.fetchone())

    def has_commit(self, commit: Commit) -> bool:
        """Test whether `commit` is in the history of this index."""
        sql = "SELECT 1 FROM commits WHERE number = ? AND token = ?"
        return bool(self._database.execute(sql, (commit.number, commit.token)).fetchall())

    def insert_shapes(self, source: Source, batch: ShapeBatch, vectors: np.ndarray) -> range:
        """Insert a source and its shapes, and delete any previous source with the same name.

        Args:
            source: The source of the shapes. An unnamed source replaces nothing.
            batch: The shapes.
            vectors: Their descriptor vectors, of shape `(count, dimensions)`.

        Returns:
            The ids of the new shapes.
        """
        deleted_count = 0 if source.name is None else self._delete_source(source.name)
        source_id = self.sources.insert(source)
        first_id = self.get_latest_commit().last_id + 1
        ids = range(first_id, first_id + len(batch.polygons))
        columns = batch.labels, batch.scores, batch.areas.tolist(), batch.on_border.tolist()
        self._database.execute_many(
            "INSERT INTO shapes VALUES (?, ?, ?, ?, ?, ?, ?)",
            zip(ids, repeat(source_id), *columns, batch.fields),
        )
        self._database.execute_many(
            "INSERT INTO vectors VALUES (?, ?)", zip(ids, vectors.astype("<f2"), strict=True)
        )
        points = batch.polygons.points.astype("<f4", order="C")
        outlines = Polygons(points, batch.polygons.counts)
        self._database.execute_many(
            "INSERT INTO outlines VALUES (?, ?)", zip(ids, outlines, strict=True)
        )
        self._insert_commit(len(ids), deleted_count)
        return ids

    def update_source(
        self,
        source: Source,
        new_source: Source,
        fields: Mapping[str, Any],
        labels: Sequence[str | None],
        replace_sizes: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        """Change the attributes of a source and of its shapes, which keep their ids.

        Args:
            source: The stored source.
            new_source: Its new attributes.
            fields: The fields to set on every shape. Other fields are kept.
            labels: A new label for each shape, or an empty sequence. None keeps a label.
            replace_sizes: `Descriptor.replace_sizes`, which is applied if the pixel size changes.
        """
        execute_many = self._database.execute_many
        ids = self.find_source_ids(str(source.name))
        self.sources.update(str(source.name), new_source)
        sql = "UPDATE shapes SET label = coalesce(?, label) WHERE id = ?"
        execute_many(sql, zip(labels, ids.tolist(), strict=False))
        if fields:
            sql = f"SELECT shapes.id, fields {_FROM_IDS.format(table='shapes')}"
            rows = [
                (encode_json({**json.loads(stored_fields or "{}"), **fields}), shape_id)
                for shape_id, stored_fields in self._database.execute(sql, [_encode_ids(ids)])
            ]
            execute_many("UPDATE shapes SET fields = ? WHERE id = ?", rows)
        self._insert_commit(0, 0)
        if new_source.pixel_size == source.pixel_size or not len(ids):
            return
        pixel_areas = compute_areas(Polygons.from_arrays(self.get_outlines(ids)))
        areas = pixel_areas * new_source.pixel_size**2
        sql = "UPDATE shapes SET area = ? WHERE id = ?"
        execute_many(sql, zip(areas.tolist(), ids.tolist(), strict=True))
        _, vectors = self.get_vectors(ids)
        if not np.array_equal(new_vectors := replace_sizes(vectors, areas), vectors):
            sql = "UPDATE vectors SET vector = ? WHERE id = ?"
            execute_many(sql, zip(new_vectors.astype("<f2"), ids.tolist(), strict=True))
            # A FAISS index is rebuilt if the commit that it represents is not in the history.
            sql = "DELETE FROM commits WHERE number < ?"
            self._database.execute(sql, [self.get_latest_commit().number])

    def delete_shapes(self, source_names: Sequence[str], ids: ShapeIds) -> int:
        """Delete whole sources and individual shapes, and return the number of deleted shapes."""
        deleted_count = self._delete_rows(ids)
        deleted_count += sum(self._delete_source(name) for name in source_names)
        self._insert_commit(0, deleted_count)
        return deleted_count

    def find_ids(self, condition: Condition | None = None) -> np.ndarray:
        """Return the sorted int64 ids of the shapes that satisfy `condition`, or of all shapes."""
        sql, parameters = condition or ("1", ())
        # Parsing one string is several times faster than fetching one Python row for each id.
        [(joined_ids,)] = self._database.execute(
            f"SELECT group_concat(id) FROM shapes WHERE {sql}", parameters
        )
        return np.sort(np.fromstring(joined_ids or "", np.int64, sep=","))

    def find_source_ids(self, name: str) -> np.ndarray:
        """Return the sorted ids of the shapes of the source called `name`."""
        sql = "source_id = (SELECT id FROM sources WHERE name = ?)"
        return self.find_ids(Condition(sql, (escape_undecodable(name),)))

    def get_vectors(
        self, ids: np.ndarray, condition: Condition | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read the vectors of the shapes in `ids` that exist and satisfy `condition`.

        Returns:
            Their `(count,)` ids and `(count, dimensions)` float32 vectors, in the order of `ids`.
        """
        sql = f"SELECT vectors.id, vector {_FROM_IDS.format(table='vectors')}"
        parameters = [_encode_ids(ids)]
        if condition is not None:
            sql += f" WHERE EXISTS (SELECT 1 FROM shapes WHERE id = vectors.id AND {condition.sql})"
            parameters += condition.parameters
        return _decode_vector_rows(self._database.execute(sql, parameters).fetchall())

    def iterate_vectors(self, after_id: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(ids, vectors)` batches of the shapes whose id exceeds `after_id`, in id order."""
        sql = "SELECT id, vector FROM vectors WHERE id > ? ORDER BY id"
        cursor = self._database.execute(sql, [after_id])
        while rows := cursor.fetchmany(_FETCH_ROW_COUNT):
            yield _decode_vector_rows(rows)

    def get_outlines(self, ids: np.ndarray) -> list[np.ndarray]:
        """Read the read-only `(point_count, 2)` float32 polygons of `ids`, in that order."""
        sql = f"SELECT points {_FROM_IDS.format(table='outlines')}"
        rows = self._database.execute(sql, [_encode_ids(ids)])
        return [_decode_polygon(points) for (points,) in rows]

    def get_shapes(self, ids: ShapeIds) -> list[Shape]:
        """Read the shapes in `ids` that exist, in that order."""
        rows = self._database.execute(
            f"SELECT shapes.id, label, score, area, on_border, fields, points, "
            f"{self.sources.get_column_list()} {_FROM_IDS.format(table='shapes')} "
            "JOIN outlines ON outlines.id = shapes.id JOIN sources ON sources.id = source_id",
            [_encode_ids(ids)],
        )
        # Decoding a source accesses the file system, so it is done once for each source.
        decode_source = cache(self.sources.decode_row)
        shapes = []
        for shape_id, label, score, area, on_border, fields, points, *source_row in rows:
            source = decode_source(*source_row)
            shapes.append(
                Shape(
                    id=shape_id,
                    source=source.name,
                    label=label,
                    score=score,
                    area=area,
                    unit=source.unit,
                    on_border=bool(on_border),
                    fields=json.loads(fields or "{}"),
                    polygon=_decode_polygon(points).copy(),
                    image=source.image,
                    image_options=source.image_options,
                    pixel_size=source.pixel_size,
                )
            )
        return shapes

    def count_shapes_by_label(self) -> dict[str, int]:
        """Count the shapes of each label. Unlabeled shapes are omitted."""
        sql = "SELECT label, count(*) FROM shapes WHERE label NOT NULL GROUP BY label"
        return dict(self._database.execute(sql))

    def _insert_commit(self, inserted_count: int, deleted_count: int) -> None:
        previous = self.get_latest_commit()
        commit = Commit(
            number=previous.number + 1,
            token=secrets.randbits(63),
            last_id=previous.last_id + inserted_count,
            size=previous.size + inserted_count - deleted_count,
        )
        self._database.execute("INSERT INTO commits VALUES (?, ?, ?, ?)", commit)
        self.is_modified = True

    def _delete_source(self, name: str) -> int:
        """Delete a source and its shapes, and return the number of deleted shapes."""
        deleted_count = self._delete_rows(self.find_source_ids(name))
        self.sources.delete(name)
        return deleted_count

    def _delete_rows(self, ids: ShapeIds) -> int:
        """Delete `ids` from the three per-shape tables, and return the number that existed."""
        sql = "DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))"
        parameters = [_encode_ids(ids)]
        self._database.execute(sql.format(table="vectors"), parameters)
        self._database.execute(sql.format(table="outlines"), parameters)
        return self._database.execute(sql.format(table="shapes"), parameters).rowcount


def _encode_ids(ids: ShapeIds) -> str:
    """Format `ids` as a JSON array."""
    return str(ids.tolist() if isinstance(ids, np.ndarray) else [int(shape_id) for shape_id in ids])


def _decode_polygon(points: bytes) -> np.ndarray:
    return np.frombuffer(points, "<f4").reshape(-1, 2)


def _decode_vector_rows(rows: list[tuple[int, bytes]]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.array([shape_id for shape_id, _ in rows], np.int64)
    vectors = np.frombuffer(b"".join([blob for _, blob in rows]), "<f2").astype(np.float32)
    return ids, vectors.reshape(len(ids), -1 if rows else 0)
