"""Directory traversal, filename normalization and atomic writes."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from keras_ese.common.disk_space import translate_disk_full_errors

# `predict` writes a journal to its output directory, and a marker file to each subdirectory.
JOURNAL_FILENAME = ".keras-ese-predict.sqlite"
OUTPUT_MARKER_FILENAME = ".keras-ese-output"


def walk_files(directory: Path, included_directory: Path | None = None) -> Iterator[str]:
    """Yield the paths of the files under a directory, sorted by name, except hidden files.

    A directory is visited once, even if several symbolic links lead to it. Predictions are not
    inputs, so the subdirectories that `predict` wrote are skipped, unless they have been moved
    out of their output directory.

    Args:
        directory: The root of the traversal. It is never skipped.
        included_directory: A subdirectory to visit even if `predict` wrote it.
    """
    visited_paths: set[str] = set()
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        is_root = not visited_paths
        is_prediction_output = (
            not is_root
            and OUTPUT_MARKER_FILENAME in filenames
            and Path(parent).with_name(JOURNAL_FILENAME).exists()
        )
        if real_path in visited_paths or (
            is_prediction_output and Path(parent) != included_directory
        ):
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__MACOSX"))
        )
        for filename in sorted(filenames):
            if not filename.startswith("."):
                yield os.path.join(parent, filename)


def normalize_filename(name: str) -> str:
    """Normalize the case and Unicode form of a filename, which differ between operating systems."""
    return unicodedata.normalize("NFC", name).casefold()


def flush_to_disk(path: Path) -> None:
    """Block until a file's content, or a directory's entries, are on the storage device."""
    is_directory = path.is_dir()
    # Windows and some network file systems cannot flush a directory.
    with suppress(OSError) if is_directory else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_temporary_path(path: Path) -> Path:
    """Return the hidden file that `write_atomically` writes before it replaces `path`."""
    return path.with_name(f".{path.name}")


@contextmanager
def write_atomically(
    path: Path, temporary_path: Path | None = None, *, durable: bool = True
) -> Iterator[Path]:
    """Create or replace a file in one step, so that an interrupted write leaves it unchanged.

    Args:
        path: The file to create or replace. Missing parent directories are created.
        temporary_path: A path on the same file system. The default is a hidden file beside `path`
            with the same suffix. Concurrent writers of one file must each pass their own.
        durable: Whether to flush the file to disk, so that it survives a power failure.

    Yields:
        The temporary path, for the block to write. It is renamed to `path` when the block ends,
        and deleted if the block raises.

    Raises:
        DiskFullError: If there is no space for the file.
    """
    temporary_path = temporary_path or get_temporary_path(path)
    with translate_disk_full_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if durable:
                flush_to_disk(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    if durable:
        flush_to_disk(path.parent)
