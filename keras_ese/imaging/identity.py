"""The identity of an image, shared by prediction directories, indexes and shards.

Stored files contain these values, so a change to their definition needs a migration.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class ImageIdentity(NamedTuple):
    """What was segmented. The path is not a part of it, because files are renamed and moved.

    Attributes:
        digest: The result of `compute_content_digest`.
        page: The selected page, or `None` for a whole file.
        channels: The selected channels, or `None` for the default selection.
    """

    digest: str
    page: int | None = None
    channels: tuple[int, ...] | None = None


def compute_content_digest(content: Path | bytes) -> str:
    """Return the hexadecimal SHA-256 digest of a file, given its path or its bytes."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_content(path: Path, digest: str) -> bool:
    """Test whether `path` is a readable file whose content has the digest `digest`."""
    try:
        return compute_content_digest(path) == digest
    except OSError:
        return False


def find_previous_path(path: Path, digest: str, stored_paths: Iterable[Path]) -> Path | None:
    """Return the stored path under which the file at `path` was recorded, or `None` if it is new.

    Args:
        path: The current location of the file.
        digest: The digest of its content.
        stored_paths: The recorded locations of all images with the same identity.

    Returns:
        `path` itself if it is stored. Otherwise, a stored path that no longer has this content,
        preferring the longest common suffix. A copy that exists beside its original is new.
    """
    stored_paths = sorted(stored_paths, key=lambda stored: -_count_common_suffix(stored, path))
    if path in stored_paths:
        return path
    return next((stored for stored in stored_paths if _is_relocated(stored, path, digest)), None)


def _is_relocated(stored_path: Path, path: Path, digest: str) -> bool:
    # Two spellings of one location, such as through a symbolic link, are one image.
    return stored_path.resolve() == path.resolve() or not has_content(stored_path, digest)


def _count_common_suffix(first: Path, second: Path) -> int:
    pairs = zip(reversed(first.parts), reversed(second.parts), strict=False)
    matches = [left == right for left, right in pairs]
    return [*matches, False].index(False)
