"""The queries that read and write the `sources` table of an index."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from retrieval.filters import encode_json
from retrieval.image_files import (
    FileState,
    ImageFile,
    build_image_options,
    escape_undecodable,
    inspect_file,
)
from retrieval.records import PIXEL_UNIT, UNNAMED_UNIT, Source
from retrieval.storage.database import Database

logger = logging.getLogger(__name__)

_VERSION_1_COLUMNS = "name, absolute_path, relative_path, image_options, pixel_size, stamp"
_COLUMNS = f"{_VERSION_1_COLUMNS}, unit, model, source_fields, digest, file_state"
_PLACEHOLDERS = ", ".join("?" * len(_COLUMNS.split(",")))
_VERSION_1_UNIT = f"iif(pixel_size = 1, '{PIXEL_UNIT}', '{UNNAMED_UNIT}')"
_AT_PATH = "(absolute_path = ? OR relative_path = ?) AND name NOT NULL"
# Each step is one seek in the index of units. `SELECT DISTINCT` would scan every source.
_SELECT_UNITS = """
WITH RECURSIVE units(name) AS (
    SELECT min(unit) FROM sources
    UNION ALL
    SELECT (SELECT min(unit) FROM sources WHERE unit > units.name) FROM units WHERE name NOT NULL
)
SELECT name FROM units WHERE name NOT NULL
"""


class SourceTable:
    """The sources of an index. Call every method inside a transaction of `database`.

    A table of format version 1 can be read as it is. The first write migrates it.

    Args:
        database: The database of the index.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._version_1_units: tuple[int, list[str]] | None = None

    def get_unit_expression(self) -> str:
        """Return the SQL expression for the unit of a row."""
        return "unit" if self._database.is_current_format() else _VERSION_1_UNIT

    def get_column_list(self) -> str:
        """Return the SQL expressions whose values are the arguments of `decode_row`."""
        if self._database.is_current_format():
            return _COLUMNS
        return f"{_VERSION_1_COLUMNS}, {_VERSION_1_UNIT}, NULL, NULL, NULL, NULL"

    def list_units(self) -> list[str]:
        """List the distinct units of the sources, in alphabetical order."""
        if self._database.is_current_format():
            return [unit for (unit,) in self._database.execute(_SELECT_UNITS)]
        [(commit_number,)] = self._database.execute("SELECT max(number) FROM commits")
        if self._version_1_units is None or self._version_1_units[0] != commit_number:
            rows = self._database.execute(f"SELECT DISTINCT {_VERSION_1_UNIT} FROM sources")
            self._version_1_units = commit_number, sorted(unit for (unit,) in rows)
        return self._version_1_units[1]

    def count_named(self) -> int:
        """Count the sources that have a name."""
        [(source_count,)] = self._database.execute("SELECT count(name) FROM sources")
        return source_count

    def get_by_name(self, name: str) -> Source | None:
        """Read the source called `name`, or return None if there is none."""
        return next(self._select("name = ?", [escape_undecodable(name)]), None)

    def find_by_substring(self, substring: str, offset: int, limit: int) -> list[Source]:
        """Read one page of the named sources, sorted by name.

        Args:
            substring: Text that each name must contain, ignoring ASCII case.
            offset: The number of matching sources to skip.
            limit: The maximum number of sources, or -1 for no limit.
        """
        clause = "instr(lower(name), lower(?)) ORDER BY name LIMIT ? OFFSET ?"
        return list(self._select(clause, (escape_undecodable(substring), limit, offset)))

    def find_by_path(self, path: Path, image_options: dict[str, Any]) -> list[Source]:
        """Read the named sources with `image_options` whose absolute or relative path is `path`."""
        clause = f"{_AT_PATH} AND image_options = ? ORDER BY id DESC"
        return list(self._select(clause, (*self._encode_paths(path), encode_json(image_options))))

    def find_names_by_digest(self, digest: str | None, image_options: dict[str, Any]) -> list[str]:
        """List the names of the sources that have `digest` and `image_options`."""
        if not self._database.is_current_format():
            return []
        sql = "SELECT name FROM sources WHERE digest = ? AND image_options = ? AND name NOT NULL"
        rows = self._database.execute(sql, (digest, encode_json(image_options)))
        return [name for (name,) in rows]

    def find_image_options(self, file: ImageFile) -> list[dict[str, Any]]:
        """List the distinct `image_options` of the sources with the path or digest of `file`."""
        sql = f"SELECT DISTINCT image_options FROM sources WHERE {_AT_PATH}"
        parameters: list[Any] = [*self._encode_paths(file.path)]
        if self._database.is_current_format():
            sql, parameters = f"{sql} OR digest = ?", [*parameters, file.digest]
        return [json.loads(options) for (options,) in self._database.execute(sql, parameters)]

    def find_files(self, path: Path) -> list[ImageFile]:
        """List the distinct files whose absolute or relative path is `path`."""
        if not self._database.is_current_format():
            return []
        sql = f"SELECT DISTINCT absolute_path, digest, file_state FROM sources WHERE {_AT_PATH}"
        return [_decode_file(*row) for row in self._database.execute(sql, self._encode_paths(path))]

    def find_paths_without_digest(self) -> dict[str, Path]:
        """Return the image path of each named source whose content is unknown, by source name."""
        rows = self._database.execute(
            "SELECT name, absolute_path FROM sources "
            "WHERE digest IS NULL AND absolute_path NOT NULL AND name NOT NULL"
        )
        return {name: Path(os.fsdecode(path)) for name, path in rows}

    def insert(self, source: Source) -> int | None:
        """Insert a source, and return its row id."""
        sql = f"INSERT INTO sources ({_COLUMNS}) VALUES ({_PLACEHOLDERS})"
        return self._database.execute(sql, self._encode_row(source)).lastrowid

    def update(self, name: str, source: Source) -> None:
        """Set every column of the source called `name`, including its name, from `source`."""
        sql = f"UPDATE sources SET ({_COLUMNS}) = ({_PLACEHOLDERS}) WHERE name = ?"
        self._database.execute(sql, (*self._encode_row(source), name))

    def delete(self, name: str) -> None:
        """Delete the source called `name`, but not its shapes."""
        self._database.execute("DELETE FROM sources WHERE name = ?", [escape_undecodable(name)])

    def migrate(self) -> None:
        """Convert a table of format version 1, and record the content of its images."""
        if self._database.is_current_format():
            return
        logger.info("Upgrading %s, which reads each indexed image once.", self._database.directory)
        self._database.upgrade_schema()
        self._database.execute(f"UPDATE sources SET unit = {_VERSION_1_UNIT}")
        sql = "SELECT id, absolute_path, image_options FROM sources WHERE absolute_path NOT NULL"
        for row_id, path, encoded_options in self._database.execute(sql).fetchall():
            # A file at the relative path could be an unrelated one, so it is not recorded.
            file, options = inspect_file(Path(path)), json.loads(encoded_options)
            options = build_image_options(file.path, options.get("page"), options.get("channels"))
            self._database.execute(
                "UPDATE sources SET digest = ?, file_state = ?, image_options = ? WHERE id = ?",
                (file.digest, file.state and json.dumps(file.state), encode_json(options), row_id),
            )

    def decode_row(self, *row: Any) -> Source:
        """Convert the values of `get_column_list` to a source, and locate its image."""
        name, absolute_path, relative_path, options, pixel_size, stamp, *row_tail = row
        unit, model, fields, digest, state = row_tail
        file = image = None
        if absolute_path:
            file = _decode_file(absolute_path, digest, state)
            # The index may have been moved together with the image, or without it.
            moved_path = os.path.join(self._database.directory, os.fsdecode(relative_path))
            image = file.find_location(Path(os.path.normpath(moved_path)))
        options, fields = json.loads(options), json.loads(fields or "{}")
        return Source(name, image, options, pixel_size, stamp, unit, model, fields, file)

    def _select(self, clause: str, parameters: Sequence[Any]) -> Iterator[Source]:
        sql = f"SELECT {self.get_column_list()} FROM sources WHERE {clause}"
        rows = self._database.execute(sql, parameters).fetchall()
        return (self.decode_row(*row) for row in rows)

    def _encode_row(self, source: Source) -> tuple[Any, ...]:
        file = source.file
        return (
            source.name and escape_undecodable(source.name),
            *(self._encode_paths(file.path) if file else (None, None)),
            encode_json(source.image_options),
            source.pixel_size,
            source.stamp,
            source.unit,
            source.model,
            encode_json(source.fields),
            file and file.digest,
            file and file.state and json.dumps(file.state),
        )

    def _encode_paths(self, path: Path) -> tuple[str | bytes, str | bytes]:
        """Return the stored forms of an absolute path: itself, and relative to the index."""
        return _encode_paths(path, self._database.directory)


@lru_cache(maxsize=16)  # Adding one image takes several queries for its path.
def _encode_paths(path: Path, directory: Path) -> tuple[str | bytes, str | bytes]:
    relative_path = str(path)
    if path.drive == directory.drive:
        relative_path = os.path.relpath(path, directory).replace(os.sep, "/")
    return _encode_path(str(path)), _encode_path(relative_path)


def _encode_path(path: str) -> str | bytes:
    """Return `path` as bytes if it is not UTF-8, which SQLite requires of text."""
    return path if escape_undecodable(path) == path else os.fsencode(path)


def _decode_file(path: str | bytes, digest: str | None, state: str | None) -> ImageFile:
    file_state = FileState(*json.loads(state)) if state else None
    return ImageFile(Path(os.fsdecode(path)), digest, file_state)
