"""The SQLite file of an index: its schema, connection and transactions."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import tenacity

from keras_ese.common.validation import validate_format_version
from keras_ese.errors import ShapeIndexError
from retrieval.image_files import FileState, read_file_state

type SettingsFactory = Callable[[], dict[str, Any]]

DATABASE_FILENAME = "shapes.sqlite"
FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"kESE")
# The maximum time that a writer waits for another writer's transaction.
_BUSY_TIMEOUT_SECONDS = 600

# Attributes, vectors and outlines are separate tables, so that a scan of one does not read the
# pages of the others.
_VERSION_1_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE commits (
    number INTEGER PRIMARY KEY,
    token INTEGER NOT NULL,   -- random, to distinguish the histories of diverged copies
    last_id INTEGER NOT NULL, -- the highest shape id ever assigned, as ids are not reused
    size INTEGER NOT NULL
);
INSERT INTO commits VALUES (0, random(), 0, 0);
CREATE TABLE sources (
    id INTEGER PRIMARY KEY,
    name TEXT UNIQUE,
    absolute_path TEXT,       -- the path of the image, as a BLOB if it is not UTF-8
    relative_path TEXT,       -- the same path, relative to the index directory
    image_options TEXT NOT NULL, -- a JSON object: the page and channels to read
    pixel_size REAL NOT NULL,
    stamp TEXT                -- a fingerprint of the inputs that produced the shapes
);
CREATE INDEX sources_by_absolute_path ON sources (absolute_path);
CREATE INDEX sources_by_relative_path ON sources (relative_path);
CREATE TABLE shapes (
    id INTEGER PRIMARY KEY,
    source_id INTEGER NOT NULL REFERENCES sources,
    label TEXT,
    score REAL,
    area REAL NOT NULL,       -- in pixels, times pixel_size squared
    on_border INTEGER NOT NULL,
    fields TEXT               -- a JSON object
);
CREATE INDEX shapes_by_source ON shapes (source_id);
CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL); -- little-endian float16
CREATE TABLE outlines (id INTEGER PRIMARY KEY, points BLOB NOT NULL) -- little-endian float32 x, y
"""
# `model` is a fingerprint, `source_fields` a JSON object, and `file_state` a `FileState` as JSON.
_VERSION_2_CHANGES = """
ALTER TABLE sources ADD COLUMN unit TEXT;
ALTER TABLE sources ADD COLUMN model TEXT;
ALTER TABLE sources ADD COLUMN source_fields TEXT;
ALTER TABLE sources ADD COLUMN digest TEXT;
ALTER TABLE sources ADD COLUMN file_state TEXT;
CREATE INDEX sources_by_digest ON sources (digest, image_options);
CREATE INDEX sources_by_unit ON sources (unit);
PRAGMA user_version = 2
"""


def _is_busy_error(error: BaseException) -> bool:
    return (
        isinstance(error, sqlite3.OperationalError)
        and error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    )


class Database:
    """One SQLite connection, shared by threads under a reentrant lock.

    Args:
        directory: The index directory.
        build_settings: A function that returns the settings of a new index. If None, the index
            must exist.

    Attributes:
        lock: The lock that each transaction holds.
        settings: The settings that were stored when the index was created.

    Raises:
        ShapeIndexError: If `directory` is not an index that this release can open or create.
    """

    def __init__(self, directory: Path, build_settings: SettingsFactory | None) -> None:
        self.directory = directory
        self.lock = threading.RLock()
        self._path = path = directory / DATABASE_FILENAME
        self._log_path = Path(f"{path}-wal")
        self._is_current_format = self._keeps_log_files = False
        # The state of the file when it was opened without locks, or None if locks are in use.
        self._unlocked_state: FileState | None = None
        if directory.is_file() or (any(directory.glob("[!.]*")) and not path.exists()):
            raise ShapeIndexError(
                f"{directory} is not a shape index. Expected a directory that contains "
                f"{DATABASE_FILENAME}, or a new or empty directory to create an index in."
            )
        if not path.exists():
            # Invalid settings must raise before the directory is created.
            self._build_initial_settings(build_settings)
        with self._wrap_sqlite_errors():
            directory.mkdir(parents=True, exist_ok=True)
            self._connect()
        try:
            with self._wrap_sqlite_errors():
                self._validate_file_size()
                self.execute("PRAGMA synchronous = FULL")
                self.execute("PRAGMA journal_size_limit = 67108864")
                if not self._has_schema():
                    self._create_schema(self._build_initial_settings(build_settings))
                self._validate_format()
                rows = self.execute("SELECT name, value FROM settings")
                self.settings: dict[str, Any] = {name: json.loads(value) for name, value in rows}
                # SQLite would delete the log files on closing, and a reader without write access
                # to the directory cannot create them.
                self._keeps_log_files = os.access(directory, os.W_OK) and os.access(path, os.W_OK)
                self._connection.setconfig(
                    sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, self._keeps_log_files
                )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the connection, after the transaction of any other thread has ended."""
        with self.lock:
            if self._keeps_log_files:
                # If the log cannot be emptied now, it remains valid, and a later close empties it.
                with suppress(sqlite3.Error):
                    self.execute("PRAGMA busy_timeout = 0")
                    self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._unlocked_state = None
            self._connection.close()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> sqlite3.Cursor:
        """Execute one statement."""
        return self._connection.execute(sql, parameters)

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Execute one statement for each of `rows`."""
        self._connection.executemany(sql, rows)

    def get_format_version(self) -> int:
        """Read the version of the stored format."""
        [(version,)] = self.execute("PRAGMA user_version")
        return version

    def is_current_format(self) -> bool:
        """Test whether the open transaction sees `FORMAT_VERSION`, and not version 1."""
        if not self._is_current_format:
            self._is_current_format = self.get_format_version() == FORMAT_VERSION
        return self._is_current_format

    def upgrade_schema(self) -> None:
        """Add the columns that format version 1 lacks. Call this inside `write_transaction`."""
        for statement in _VERSION_2_CHANGES.split(";"):
            self.execute(statement)

    def read_transaction(self) -> AbstractContextManager[None]:
        """Open a transaction that reads one snapshot, or join this thread's open transaction."""
        return self._open_transaction("BEGIN")

    def write_transaction(self) -> AbstractContextManager[None]:
        """Open a transaction that is committed atomically and durably when the block ends."""
        return self._open_transaction("BEGIN IMMEDIATE")

    @contextmanager
    def _open_transaction(self, begin_statement: str) -> Iterator[None]:
        with self.lock, self._wrap_sqlite_errors():
            if self._connection.in_transaction:
                yield
                return
            if self._unlocked_state and (self._has_log_files() or self._has_changed_unlocked()):
                self._connection.close()
                self._connect()
            try:
                with self._connection:
                    self.execute(begin_statement)
                    yield
            except BaseException:
                self._is_current_format = False  # An upgrade may have been rolled back.
                raise
            finally:
                if self._has_changed_unlocked():
                    raise ShapeIndexError(
                        f"{self.directory} was modified while it was read without write access. "
                        "Repeat the request."
                    )

    def _connect(self) -> None:
        # Without its log files, SQLite opens a database in a read-only directory only as immutable.
        # No writer has it open then, and `_open_transaction` reconnects as soon as one has.
        is_unlocked = not os.access(self.directory, os.W_OK) and not self._has_log_files()
        self._unlocked_state = read_file_state(self._path) if is_unlocked else None
        self._connection = sqlite3.connect(
            self._path.absolute().as_uri() + ("?immutable=1" if is_unlocked else ""),
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )

    def _has_log_files(self) -> bool:
        log_state = read_file_state(self._log_path)
        return log_state is not None and (log_state.size > 0 or os.path.exists(f"{self._path}-shm"))

    def _has_changed_unlocked(self) -> bool:
        state = self._unlocked_state
        return state is not None and state != read_file_state(self._path)

    def _validate_file_size(self) -> None:
        """Refuse an incomplete last page, which SQLite would pad with zeros."""
        [(page_size,)] = self.execute("PRAGMA page_size")
        file_size = self._path.stat().st_size
        # The log completes a page that a checkpoint is writing, or could not finish. The rollback
        # journal undoes the interrupted first write of a new index.
        log_states = map(read_file_state, (self._log_path, Path(f"{self._path}-journal")))
        is_complete = file_size % page_size == 0 or any(log and log.size for log in log_states)
        if not is_complete and self._path.stat().st_size == file_size:
            raise ShapeIndexError(
                f"{self._path} is truncated, or is not a database: its {file_size} bytes are not "
                f"a multiple of the page size, {page_size}. Restore it from a complete copy."
            )

    @contextmanager
    def _wrap_sqlite_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeEncodeError) as error:
            raise ShapeIndexError(f"Cannot use the index {self.directory}: {error}") from error

    def _build_initial_settings(self, build_settings: SettingsFactory | None) -> dict[str, Any]:
        if build_settings is None:
            raise ShapeIndexError(
                f"There is no shape index at {self.directory}. Check the path, or create the "
                "index with `keras-ese index add`."
            )
        return build_settings()

    def _validate_format(self) -> None:
        [(application_id,)] = self.execute("PRAGMA application_id")
        version = self.get_format_version()
        if application_id != _APPLICATION_ID:
            raise ShapeIndexError(
                f"{self.directory} is not a shape index: its {DATABASE_FILENAME} has "
                f"application_id={application_id}, not {_APPLICATION_ID}. Use another directory."
            )
        validate_format_version(self.directory, version, FORMAT_VERSION, ShapeIndexError)

    def _has_schema(self) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master").fetchall())

    def _create_schema(self, settings: dict[str, Any]) -> None:
        self._enable_write_ahead_log()
        with self.write_transaction():
            # Another process may have created the schema since the caller's check.
            if not self._has_schema():
                for statement in _VERSION_1_SCHEMA.split(";"):
                    self.execute(statement)
                self.upgrade_schema()
                rows = [(name, json.dumps(value)) for name, value in settings.items()]
                self.execute_many("INSERT INTO settings VALUES (?, ?)", rows)

    # SQLite ignores the busy timeout when it changes the journal mode.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_busy_error),
        stop=tenacity.stop_after_attempt(100),
        wait=tenacity.wait_fixed(0.05),
        reraise=True,
    )
    def _enable_write_ahead_log(self) -> None:
        self.execute("PRAGMA journal_mode = WAL")
