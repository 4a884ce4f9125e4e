"""What an index records about an image file, and the tests of whether a file is that image."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from keras_ese.errors import ImageError
from keras_ese.imaging.identity import compute_content_digest
from keras_ese.imaging.metadata import read_image_metadata


class FileState(NamedTuple):
    """The attributes of a file that show, without reading it, that it has not changed."""

    size: int
    modification_time_ns: int
    inode: int


class ImageFile(NamedTuple):
    """The last known location of an image, and its content.

    Attributes:
        path: The absolute path, from `normalize_path`.
        digest: The digest of the content, or None if it is unknown.
        state: The state of the file when it had that content, or None if it was not found.
    """

    path: Path
    digest: str | None = None
    state: FileState | None = None

    def is_unmodified_at(self, path: Path, state: FileState) -> bool:
        """Test whether `path`, whose state is `state`, is this file. It is not read."""
        if self.state is None:
            return False
        # At another path, only the inode distinguishes a moved file from an unrelated one.
        return state[:2] == self.state[:2] if path == self.path else state == self.state

    def find_location(self, alternative_path: Path) -> Path | None:
        """Return whichever of `alternative_path` and `path` has this image, or None."""
        paths = dict.fromkeys((alternative_path, self.path))
        states = {path: state for path in paths if (state := read_file_state(path))}
        if self.digest is None:
            if len(states) == 2 and _hash_file(alternative_path) != _hash_file(self.path):
                return self.path
            return next(iter(states), None)
        for path, state in states.items():
            has_same_size = self.state is None or state.size == self.state.size
            if self.is_unmodified_at(path, state) or (
                has_same_size and _hash_file(path) == self.digest
            ):
                return path
        return None


def normalize_path(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute, and resolve the symbolic links among its directories."""
    path = Path(path)
    return path.parent.resolve() / path.name


def read_file_state(path: Path) -> FileState | None:
    """Return the state of the regular file at `path`, or None if there is none."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ino)


def inspect_file(path: Path, known_files: Iterable[ImageFile] = ()) -> ImageFile:
    """Describe the file at `path`. It is hashed unless it is one of `known_files`, unmodified."""
    state = read_file_state(path)
    if state is None:
        return ImageFile(path)
    for known_file in known_files:
        if known_file.is_unmodified_at(path, state):
            return ImageFile(path, known_file.digest, state)
    digest = _hash_file(path)
    return ImageFile(path, digest, state if digest else None)


def build_image_options(
    path: Path | None, page: int | None = None, channels: Sequence[int] | None = None
) -> dict[str, Any]:
    """Return the page and channels in their stored form. A file of one page has no `page`."""
    if page == 0 and path is not None:
        with suppress(ImageError):
            page = None if read_image_metadata(path).page_count == 1 else page
    options: dict[str, Any] = {} if page is None else {"page": int(page)}
    return options if channels is None else options | {"channels": list(map(int, channels))}


def escape_undecodable(text: str | os.PathLike[str]) -> str:
    r"""Replace each byte of a file name that is not UTF-8 by an escape, such as `\xe9`."""
    return os.fspath(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def _hash_file(path: Path) -> str | None:
    """Return the digest of a file, or None if it cannot be read."""
    try:
        status = path.stat()
        return _hash_file_version(path, status.st_size, status.st_ctime_ns, status.st_ino)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _hash_file_version(path: Path, *version: int) -> str:
    """Return the digest of a file. `version` is only a part of the cache key."""
    return compute_content_digest(path)
