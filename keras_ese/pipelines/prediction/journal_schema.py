"""The tables of the prediction journal."""

import sqlite3
from pathlib import Path

from keras_ese.common.validation import validate_format_version
from keras_ese.errors import DataError
from keras_ese.pipelines.prediction.journal_migration import copy_earlier_tables

_FORMAT_VERSION = 3
# `fields`, `channels`, `id` and `categories` are JSON. `settings` is the fingerprint of the model
# and the options. `written` has the digest of every file that `predict` wrote.
_TABLES = """
CREATE TABLE files (
    key INTEGER PRIMARY KEY, path BLOB, size INTEGER, mtime_ns INTEGER, digest TEXT, fields TEXT
);
CREATE TABLE images (
    key INTEGER PRIMARY KEY, file INTEGER, page INTEGER, channels TEXT, name TEXT, id TEXT
);
CREATE TABLE parts (
    image INTEGER, part TEXT, model INTEGER, settings TEXT, objects INTEGER, content BLOB,
    PRIMARY KEY (image, part)
);
CREATE TABLE models (key INTEGER PRIMARY KEY, fingerprint TEXT UNIQUE, categories TEXT);
CREATE TABLE yolo_classes (key INTEGER PRIMARY KEY, name TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS written (digest BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_RENAME_EARLIER_TABLES = """
ALTER TABLE images RENAME TO earlier_images;
ALTER TABLE parts RENAME TO earlier_parts;
"""


def upgrade_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Create the tables of a new journal, or migrate an earlier version, in one transaction.

    Raises:
        DataError: If the journal at `path` is from a newer release.
    """
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    validate_format_version(path, version, _FORMAT_VERSION, DataError)
    if version == _FORMAT_VERSION:
        return
    has_tables = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'parts'").fetchall()
    with connection:
        connection.executescript(f"BEGIN; {_RENAME_EARLIER_TABLES if has_tables else ''} {_TABLES}")
        if has_tables:
            copy_earlier_tables(connection, version, path.parent)
            for table in ("earlier_images", "earlier_parts", "retained_settings"):
                connection.execute(f"DROP TABLE IF EXISTS {table}")
        connection.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")
