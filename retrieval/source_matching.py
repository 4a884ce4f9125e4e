"""Find the stored source of an image by its content, page and channels, and name a new one."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_ese.imaging.identity import find_previous_path
from retrieval.image_files import (
    ImageFile,
    escape_undecodable,
    inspect_file,
    normalize_path,
)
from retrieval.records import Source
from retrieval.storage.source_table import SourceTable


def identify_file(
    table: SourceTable, path: str | os.PathLike[str], *known_files: ImageFile
) -> ImageFile:
    """Describe a file. It is hashed unless `table` or `known_files` has it unmodified."""
    path = normalize_path(path)
    return inspect_file(path, [*known_files, *table.find_files(path)])


def find_source(
    table: SourceTable,
    file: ImageFile,
    image_options: dict[str, Any],
    claimed_paths: Mapping[str | None, Path] | None = None,
) -> Source | None:
    """Find the source that holds an image, or an earlier version of its file.

    Args:
        table: The sources of the index.
        file: The image file.
        image_options: Its page and channels, from `build_image_options`.
        claimed_paths: For each source name, the file of the same listing that it belongs to. Two
            entries of one listing are two images, even if their files are missing.
    """

    def is_available(name: str | None) -> bool:
        return not claimed_paths or claimed_paths.get(name, file.path) == file.path

    sources_at_path = [
        (source, source.file)
        for source in table.find_by_path(file.path, image_options)
        if source.file and is_available(source.name)
    ]
    for source, stored_file in sources_at_path:
        if file.digest and stored_file.digest == file.digest:
            return source
    names = filter(is_available, table.find_names_by_digest(file.digest, image_options))
    if moved_source := _select_moved_source(file, [table.get_by_name(name) for name in names]):
        return moved_source
    for source, stored_file in sources_at_path:
        # A source whose image exists elsewhere is not an earlier version of this file. A relative
        # path identifies nothing but an image of unknown content, because indexes are moved.
        if stored_file.digest is None and source.image == file.path:
            return source
        if stored_file.path == file.path and source.image is None:
            return source
    return None


def find_sources_of_file(table: SourceTable, path: str | os.PathLike[str]) -> list[Source]:
    """Find the source of every indexed page and channel selection of a file."""
    file = identify_file(table, path)
    sources = (find_source(table, file, options) for options in table.find_image_options(file))
    return [source for source in sources if source]


def format_source_name(image: str | os.PathLike[str], image_options: Mapping[str, Any]) -> str:
    """Append the page and channels to a path or URL, as in `a.tif[3][channels 0,2]`."""
    name = escape_undecodable(image)
    if "page" in image_options:
        name += f"[{image_options['page']}]"
    if "channels" in image_options:
        name += f"[channels {','.join(map(str, image_options['channels']))}]"
    return name


def choose_source_name(
    table: SourceTable,
    image: str | os.PathLike[str],
    file: ImageFile,
    image_options: Mapping[str, Any],
    source: Source | None,
) -> str:
    """Return the name under which an image is stored.

    Args:
        table: The sources of the index.
        image: The path of the image, as the user wrote it.
        file: The image file.
        image_options: Its page and channels.
        source: The result of `find_source`. It keeps its name, unless that name is a path from
            which the file was moved.
    """
    if source and not (file.state and source.image is None and _has_outdated_name(source, file)):
        return str(source.name)
    absolute_name = format_source_name(os.path.abspath(image), image_options)
    names = itertools.chain(
        [format_source_name(image, image_options), absolute_name],
        (f"{absolute_name} ({number})" for number in itertools.count(2)),
    )
    own_name = source and source.name
    return next(name for name in names if name == own_name or not table.get_by_name(name))


def resolve_source_name(
    table: SourceTable, image: str | os.PathLike[str], image_options: dict[str, Any]
) -> str:
    """Return the name of the source of an image, or the name that a new source would get."""
    file = identify_file(table, image)
    if source := find_source(table, file, image_options):
        return str(source.name)
    if file.state is None:
        return format_source_name(image, image_options)
    return choose_source_name(table, image, file, image_options, None)


def _has_outdated_name(source: Source, file: ImageFile) -> bool:
    if source.file is None or source.file.path == file.path:
        return False
    return os.path.basename(str(source.name)).startswith(escape_undecodable(source.file.path.name))


def _select_moved_source(file: ImageFile, sources: list[Source | None]) -> Source | None:
    """Select the one of `sources`, which have the content of `file`, that is not a copy of it."""
    source_by_path = {
        source.image or source.file.path: source
        for source in sources
        if source and source.file
        # Excluding the copies that exist spares `find_previous_path` from hashing them again.
        if source.image is None or file.state is None or source.image.samefile(file.path)
    }
    # If `file` is missing, it cannot be a copy of any source. No stored path has the empty digest.
    digest = file.digest if file.state and file.digest else ""
    previous_path = find_previous_path(file.path, digest, source_by_path)
    return source_by_path[previous_path] if previous_path else None
