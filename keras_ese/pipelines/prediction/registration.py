"""The reconciliation of a journal with the inputs of a run."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from keras_ese.errors import ImageError
from keras_ese.imaging.identity import ImageIdentity
from keras_ese.pipelines.prediction import file_matching, naming
from keras_ese.pipelines.prediction.output_directory import OutputDirectory
from keras_ese.pipelines.prediction.records import (
    FileRecord,
    FileState,
    ImageId,
    ImageRecord,
    Source,
)


def register_files(
    directory: OutputDirectory, paths: Collection[Path], fields: Mapping[Path, Mapping[str, str]]
) -> tuple[dict[Path, FileRecord], dict[Path, ImageError]]:
    """Record the current location and content of the input files.

    A file that has moved keeps its results. Results are discarded if the file at their path has
    other content, and their own content is not among the inputs.

    Args:
        directory: The output directory.
        paths: The input files.
        fields: The filename fields of each file. A file that is missing keeps its stored ones.

    Returns:
        The record of each readable file, and the error of each other file.
    """
    journal = directory.journal
    outcomes = file_matching.read_file_states(paths, journal.files.values())
    errors = {path: error for path, error in outcomes.items() if isinstance(error, ImageError)}
    states = {path: state for path, state in outcomes.items() if isinstance(state, FileState)}
    updated_files = file_matching.recover_digests(journal.files.values(), states.values())
    files = file_matching.match_files(states.values(), journal.files.values())

    matched_files = set(files.values())
    unmatched_files = [file for file in journal.files.values() if file not in matched_files]
    updated_files += _follow_directories(directory, unmatched_files, files, states)
    for file in unmatched_files:
        if file.state.path in states:
            directory.discard_results(file)
            # The record of an edited file is reused, so that its images keep their names and ids.
            if files.setdefault(file.state.path, file) is not file:
                journal.delete_file(file)

    unused_keys = itertools.count(max(journal.files, default=0) + 1)
    for path, state in states.items():
        file = files.get(path) or files.setdefault(path, FileRecord(next(unused_keys), state))
        directory.relocate_file(file, state)
        file.fields = fields.get(path, file.fields)
    journal.save_files([*(f for f in updated_files if f.key in journal.files), *files.values()])
    return {path: files[path] for path in states}, errors


def _follow_directories(
    directory: OutputDirectory,
    unmatched_files: Sequence[FileRecord],
    matches: Mapping[Path, FileRecord],
    states: Collection[Path],
) -> list[FileRecord]:
    """Move the unmatched records of each renamed directory with it, and return them.

    An image that was edited or deleted in the renamed directory is then recognized as such.
    """
    renamed_directories = file_matching.find_renamed_directories(
        matches, directory.journal.files.values()
    )
    recorded_paths = {file.state.path for file in unmatched_files} | matches.keys()
    moved_files = []
    for file in unmatched_files:
        if parent := renamed_directories.get(file.state.path.parent):
            path = parent / file.state.path.name
            # A file that is not an input has not been hashed, so it may be an unrelated image.
            if path not in recorded_paths and (path in states or not path.exists()):
                recorded_paths.add(path)
                directory.relocate_file(file, file.state._replace(path=path))
                moved_files.append(file)
    return moved_files


def register_images(
    directory: OutputDirectory,
    files: Mapping[Path, FileRecord],
    requested_ids: Mapping[Source, ImageId | None],
    earlier_settings: str,
) -> list[ImageRecord]:
    """Find or create the record of each source, with a unique output name and image id.

    Args:
        directory: The output directory.
        files: The result of `register_files`.
        requested_ids: For each source, its id in the annotations, or `None`.
        earlier_settings: The fingerprint that format versions 1 and 2 stored for this run. It
            covers the page and the channels, so it identifies migrated images that lack them.
    """
    journal = directory.journal
    stored_images = journal.list_images()
    # Identical files are distinct images, so the file is a part of the key.
    images = {(image.file, image.identity): image for image in stored_images}
    unused_keys = itertools.count(max((image.key for image in stored_images), default=0) + 1)
    migrated_images = {
        (image.file, image.page): image
        for image in stored_images
        if earlier_settings != directory.settings
        and any(part.settings == earlier_settings for part in journal.get_parts(image).values())
    }
    requests: dict[ImageRecord, ImageId | None] = {}
    for (path, page, channels), image_id in requested_ids.items():
        file = files[path]
        image = images.get((file, ImageIdentity(file.state.digest or "", page, channels)))
        image = image or migrated_images.pop((file, page), None)
        image = image or migrated_images.pop((file, None), None)
        if image is None:
            image = ImageRecord(next(unused_keys), file, page, channels)
            file.images.append(image)
        image.page, image.channels = page, channels
        requests[image] = image_id
    naming.assign_output_names(requests, stored_images)
    naming.assign_image_ids(requests, stored_images)
    journal.save_files(files.values())
    directory.adopt_results(earlier_settings, requests)
    return list(requests)
