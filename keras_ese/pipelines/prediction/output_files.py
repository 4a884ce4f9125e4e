"""Atomic writes to an output directory that never destroy the user's files."""

from collections.abc import Iterable
from pathlib import Path

from keras_ese.common.files import write_atomically
from keras_ese.pipelines.prediction.journal import Journal


class OutputFiles:
    """The writer of all files in an output directory.

    A file that was edited, or that `predict` did not write, is protected: only `overwrite` replaces
    it, and it is never deleted.

    Args:
        directory: The output directory.
        journal: The journal that has the digests of the written files.
        overwrite: Whether to replace protected files.

    Attributes:
        protected_paths: The files that were not replaced because they are protected.
    """

    def __init__(self, directory: Path, journal: Journal, *, overwrite: bool) -> None:
        self._temporary_path = directory / ".partial"
        self._journal = journal
        self._overwrite = overwrite
        self.protected_paths: list[Path] = []

    def is_unmodified(self, path: Path) -> bool:
        """Test whether `path` is a file with the content that `predict` wrote."""
        return path.is_file() and self._journal.is_unmodified_output(path)

    def write_file(self, path: Path, chunks: Iterable[bytes]) -> bool:
        """Write `chunks` to `path` unless it is protected, and return whether it was written."""
        try:
            with self._temporary_path.open("wb") as file:
                file.writelines(chunks)
            return self.commit_file(self._temporary_path, path)
        finally:
            self._temporary_path.unlink(missing_ok=True)

    def commit_file(self, temporary_path: Path, path: Path) -> bool:
        """Move a complete file to `path` unless that is protected, and return whether it moved."""
        if path.exists() and not (self._overwrite or self.is_unmodified(path)):
            self.protected_paths.append(path)
            return False
        # The digest is recorded before the rename, so an interrupt cannot leave an unknown file.
        # Outputs can be recomputed, so they are not worth one `fsync` each.
        with write_atomically(path, temporary_path, durable=False):
            self._journal.record_file_digest(temporary_path)
        return True

    def delete_file(self, path: Path) -> None:
        """Delete the file at `path` if it is not protected, or if it is a broken link."""
        if self.is_unmodified(path) or (path.is_symlink() and not path.exists()):
            path.unlink()
