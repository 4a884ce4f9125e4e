"""The SQLite journal from which an interrupted prediction run resumes."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_ese.common.files import JOURNAL_FILENAME
from keras_ese.errors import DataError
from keras_ese.imaging.identity import compute_content_digest
from keras_ese.inference.model_info import ModelInfo
from keras_ese.pipelines.prediction.journal_schema import upgrade_schema
from keras_ese.pipelines.prediction.records import (
    FileRecord,
    FileState,
    Fragment,
    ImageRecord,
    ModelRecord,
)


class PartSummary(NamedTuple):
    """The fingerprint of the model and options that produced a part, and its instance count."""

    settings: str
    instance_count: int


class Journal:
    """The record of the work done in one output directory. One process at a time can open it.

    A *part* is one output of one image. It is either a file of its own, or a fragment of a file
    that covers all images. The journal stores the content of the fragments, and the digest of
    every file that was written. Each method that writes is one transaction.

    Args:
        directory: The output directory, which must exist.

    Attributes:
        files: Every recorded input file with its images, by key. Call `save_files` after a change.

    Raises:
        DataError: If the journal is locked, corrupt or from a newer release.
    """

    def __init__(self, directory: Path) -> None:
        self.files: dict[int, FileRecord] = {}
        path = directory / JOURNAL_FILENAME
        self._connection = sqlite3.connect(path, timeout=0)
        try:
            self._initialize(path)
        except DataError:
            self.close()
            raise
        except sqlite3.DatabaseError as error:
            self.close()
            error_code = getattr(error, "sqlite_errorcode", None)
            if error_code == sqlite3.SQLITE_FULL:
                raise  # The journal is intact, so the advice below does not apply.
            is_locked = error_code == sqlite3.SQLITE_BUSY
            reason = "another `predict` is writing to its directory" if is_locked else error
            raise DataError(
                f"{path} cannot be opened: {reason}. Use another output directory."
            ) from None

    def _initialize(self, path: Path) -> None:
        """Lock the database, create or migrate its tables and load the files and images."""
        connection = self._connection
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        upgrade_schema(connection, path)
        connection.execute("PRAGMA synchronous = OFF")
        for key, encoded_path, *content, fields in connection.execute("SELECT * FROM files"):
            state = FileState(Path(os.fsdecode(encoded_path)), *content)
            self.files[key] = FileRecord(key, state, json.loads(fields))
        for key, file_key, page, channels, name, image_id in connection.execute(
            "SELECT * FROM images"
        ):
            file, channels = self.files[file_key], json.loads(channels)
            channels = None if channels is None else tuple(channels)
            file.images.append(ImageRecord(key, file, page, channels, name, json.loads(image_id)))

    def close(self) -> None:
        """Close the database and release its lock."""
        self._connection.close()

    def list_images(self) -> list[ImageRecord]:
        """List all images, sorted by path, page and channels."""
        return sorted(
            (image for file in self.files.values() for image in file.images),
            key=lambda image: (os.fsencode(image.path), image.page or 0, image.channels or ()),
        )

    def save_files(self, files: Iterable[FileRecord]) -> None:
        """Insert or update files and their images."""
        with self._connection as connection:
            for file in files:
                self.files[file.key] = file
                path, *content = file.state
                connection.execute(
                    "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)",
                    (file.key, os.fsencode(path), *content, json.dumps(file.fields)),
                )
                for image in file.images:
                    channels, image_id = json.dumps(image.channels), json.dumps(image.image_id)
                    connection.execute(
                        "REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?)",
                        (image.key, file.key, image.page, channels, image.name, image_id),
                    )

    def delete_file(self, file: FileRecord) -> None:
        """Delete a file with its images and their parts."""
        image_keys = [(image.key,) for image in file.images]
        with self._connection as connection:
            connection.executemany("DELETE FROM parts WHERE image = ?", image_keys)
            connection.executemany("DELETE FROM images WHERE key = ?", image_keys)
            connection.execute("DELETE FROM files WHERE key = ?", [file.key])
        del self.files[file.key]

    def register_model(self, fingerprint: str, info: ModelInfo) -> int:
        """Record a model unless it is known, and return its key."""
        categories = list(zip(map(int, info.category_ids), info.class_names, strict=True))
        with self._connection as connection:
            statement = "INSERT OR IGNORE INTO models VALUES (NULL, ?, ?)"
            connection.execute(statement, (fingerprint, json.dumps(categories)))
        query = "SELECT key FROM models WHERE fingerprint = ?"
        return int(connection.execute(query, [fingerprint]).fetchone()[0])

    def list_models(self, part: str) -> dict[int, ModelRecord]:
        """List the models that have results in `part` by key, in the order of their first use."""
        query = (
            "SELECT * FROM models WHERE key IN (SELECT model FROM parts WHERE part = ?) "
            "ORDER BY key"
        )
        return {
            key: ModelRecord(fingerprint, dict(json.loads(categories)))
            for key, fingerprint, categories in self._connection.execute(query, [part])
        }

    def register_yolo_classes(self, class_names: Sequence[str]) -> list[str]:
        """Append unknown names to the classes of the YOLO dataset, and return all its classes."""
        with self._connection as connection:
            statement = "INSERT OR IGNORE INTO yolo_classes (name) VALUES (?)"
            connection.executemany(statement, [(name,) for name in class_names])
        query = "SELECT name FROM yolo_classes ORDER BY key"
        return [name for (name,) in connection.execute(query)]

    def get_parts(self, image: ImageRecord) -> dict[str, PartSummary]:
        """Return the summary of each recorded part of `image`, by part name."""
        query = "SELECT part, settings, objects FROM parts WHERE image = ?"
        rows = self._connection.execute(query, [image.key])
        return {part: PartSummary(*summary) for part, *summary in rows}

    def read_fragment(self, image: ImageRecord, part: str) -> Fragment | None:
        """Return the fragment of one part, or `None` if the part is missing or has no content."""
        query = "SELECT model, content FROM parts WHERE image = ? AND part = ? AND length(content)"
        row = self._connection.execute(query, (image.key, part)).fetchone()
        return Fragment(image, *row) if row else None

    def iter_fragments(self, part: str) -> Iterator[Fragment]:
        """Yield the nonempty fragments of `part`, in the order of `list_images`."""
        return filter(None, (self.read_fragment(image, part) for image in self.list_images()))

    def record_parts(
        self, image: ImageRecord, model: int, summary: PartSummary, parts: Mapping[str, bytes]
    ) -> None:
        """Mark parts of an image as completed.

        Args:
            image: The image.
            model: The result of `register_model`.
            summary: The settings, and the number of instances in the image.
            parts: The fragment of each part, by name. It is empty for a part with its own file.
        """
        rows = [(image.key, part, model, *summary, content) for part, content in parts.items()]
        with self._connection:
            self._connection.executemany("REPLACE INTO parts VALUES (?, ?, ?, ?, ?, ?)", rows)

    def delete_parts(self, image: ImageRecord, parts: Collection[str]) -> None:
        """Delete the records of some parts of `image`."""
        statement = "DELETE FROM parts WHERE image = ? AND part = ?"
        with self._connection:
            self._connection.executemany(statement, [(image.key, part) for part in parts])

    def relabel_parts(
        self, images: Iterable[ImageRecord], earlier_settings: str, settings: str, model: int
    ) -> None:
        """Attribute the parts of `images` with `earlier_settings` to `settings` and `model`."""
        statement = (
            "UPDATE parts SET settings = :settings, model = :model "
            "WHERE image = :image AND settings = :earlier AND model != :model"
        )
        values = {"settings": settings, "model": model, "earlier": earlier_settings}
        with self._connection as connection:
            connection.executemany(statement, (values | {"image": image.key} for image in images))

    def record_file_digest(self, path: Path) -> None:
        """Record the content of the file at `path` as an output of `predict`."""
        with self._connection:
            self._connection.execute("REPLACE INTO written VALUES (?)", [_compute_digest(path)])

    def is_unmodified_output(self, path: Path) -> bool:
        """Test whether `predict` wrote this content, so that replacing the file loses no edits."""
        query = "SELECT 1 FROM written WHERE digest = ?"
        return self._connection.execute(query, [_compute_digest(path)]).fetchone() is not None


def _compute_digest(path: Path) -> bytes:
    return bytes.fromhex(compute_content_digest(path))
