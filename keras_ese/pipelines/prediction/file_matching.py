"""Matching of input files to the files in a journal, by their content."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from keras_ese.common.concurrency import prefetch_map
from keras_ese.errors import ImageError
from keras_ese.imaging.identity import compute_content_digest, find_previous_path
from keras_ese.imaging.opening import wrap_decode_errors
from keras_ese.pipelines.prediction.records import FileRecord, FileState

_HASH_THREAD_COUNT = 4


def read_file_states(
    paths: Collection[Path], files: Iterable[FileRecord]
) -> dict[Path, FileState | ImageError]:
    """Hash each file, unless `files` has its digest for the same path, size and mtime."""
    digests = {file.state[:3]: file.state.digest for file in files}

    def read_state(path: Path) -> FileState | ImageError:
        try:
            with wrap_decode_errors(path):
                # The mtime is read first, so a file that changes meanwhile is hashed again later.
                stat = path.stat()
                version = path, stat.st_size, stat.st_mtime_ns
                return FileState(*version, digests.get(version) or compute_content_digest(path))
        except ImageError as error:
            return error

    states = prefetch_map(read_state, paths, 2 * _HASH_THREAD_COUNT, _HASH_THREAD_COUNT)
    return dict(zip(paths, states, strict=True))


def recover_digests(files: Iterable[FileRecord], states: Collection[FileState]) -> list[FileRecord]:
    """Set the digest of migrated files that have their recorded name, size and mtime.

    Args:
        files: The files of the journal.
        states: The inputs of the run, among which a file that has moved is searched for.

    Returns:
        The files that were updated.
    """
    unhashed_files = [file for file in files if file.state.digest is None]
    digests = {state[:3]: state.digest for state in states}
    digests_by_name = {(state.path.name, *state[1:3]): state.digest for state in states}
    for file in unhashed_files:
        path, size, mtime_ns, digest = file.state
        if not path.exists():
            digest = digests_by_name.get((path.name, size, mtime_ns))
        else:
            with suppress(OSError):
                if (path.stat().st_size, path.stat().st_mtime_ns) == (size, mtime_ns):
                    digest = digests.get(file.state[:3]) or compute_content_digest(path)
        file.state = file.state._replace(digest=digest)
    return [file for file in unhashed_files if file.state.digest]


def match_files(
    states: Collection[FileState], files: Iterable[FileRecord]
) -> dict[Path, FileRecord]:
    """Find the record with the same content for each input that has one, by the input's path."""
    candidates: dict[str | None, dict[Path, FileRecord]] = defaultdict(dict)
    for file in files:
        candidates[file.state.digest][file.state.path] = file
    # Files that have not moved are matched first, so that a copy cannot take their records.
    matches = {
        state.path: candidates[state.digest].pop(state.path)
        for state in states
        if state.path in candidates[state.digest]
    }
    for path, _, _, digest in states:
        if path in matches or digest is None:
            continue
        if previous_path := find_previous_path(path, digest, candidates[digest]):
            matches[path] = candidates[digest].pop(previous_path)
    return matches


def find_renamed_directories(
    matches: Mapping[Path, FileRecord], files: Iterable[FileRecord]
) -> dict[Path, Path]:
    """Map each missing directory of `files` to the one that has at least half of its files.

    A smaller share is no evidence, because unrelated plates can have an identical blank image.
    """
    file_counts = Counter(file.state.path.parent for file in files)
    move_counts = Counter((file.state.path.parent, path.parent) for path, file in matches.items())
    return {
        previous: current
        for (previous, current), count in move_counts.items()
        if 2 * count >= file_counts[previous] and not previous.exists()
    }


def find_deleted_files(files: Iterable[FileRecord], inputs: Collection[Path]) -> list[FileRecord]:
    """List the files that are missing from an existing directory, or from under one of `inputs`.

    The files of any other missing directory are not listed, because it may be moved or unmounted.
    """
    input_paths = set(inputs)
    return [
        file
        for file in files
        if not file.state.path.exists()
        and (file.state.path.parent.is_dir() or input_paths.intersection(file.state.path.parents))
    ]
