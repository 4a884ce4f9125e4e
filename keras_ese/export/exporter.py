"""Writing of a model as the next numbered version of an export."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from keras_ese.common.disk_space import translate_disk_full_errors
from keras_ese.common.files import flush_to_disk
from keras_ese.common.validation import validate_choice
from keras_ese.errors import ModelError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.models.tracing import InferenceFunction
from keras_ese.runtimes.manifest import (
    EXPORT_FORMATS,
    MANIFEST_FILENAME,
    find_version,
    list_versions,
    read_manifest,
    serialize_manifest,
    validate_base_directory,
)


def export_model(
    inference_function: InferenceFunction,
    info: ModelInfo,
    directory: Path,
    format: str = "savedmodel",
    **options: Any,
) -> Path:
    """Write the next version of an export atomically. Concurrent exports get distinct numbers.

    Args:
        inference_function: The model's inference function, with its weights as constants.
        info: The model's metadata, which is stored in the manifest.
        directory: The export's base directory. It is created if it does not exist.
        format: One of `EXPORT_FORMATS`.
        **options: Keyword arguments for the writer of `format`.

    Returns:
        The new version directory, such as `directory / "1"`.

    Raises:
        ConfigError: If `format` is unknown.
        ModelError: If `directory` is a file, a version directory or an export in another format.
        DiskFullError: If there is no space for the version. No part of it is left.
    """
    validate_choice("format", format, EXPORT_FORMATS)
    directory = directory.expanduser()
    _validate_destination(directory, format)
    with translate_disk_full_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_errors(directory),
        TemporaryDirectory(prefix=".unfinished-", dir=directory) as temporary_directory,
    ):
        # The temporary directory itself has mode 0700, and a server often runs as another user.
        staging_directory = Path(temporary_directory, "version")
        staging_directory.mkdir()
        _import_writer(format)(inference_function, info, staging_directory, **options)
        (staging_directory / MANIFEST_FILENAME).write_text(serialize_manifest(info, format=format))
        for path in (*staging_directory.rglob("*"), staging_directory):
            flush_to_disk(path)
        version_directory = _rename_to_next_version(staging_directory, directory)
    flush_to_disk(directory)
    return version_directory


def _validate_destination(directory: Path, format: str) -> None:
    if directory.is_file():
        raise ModelError(f"{directory} is a file. Pass a directory for the export's versions.")
    validate_base_directory(directory)
    if latest_version := find_version(directory):
        existing_format = read_manifest(latest_version)["format"]
        if existing_format != format:
            raise ModelError(
                f"{directory} holds {existing_format} exports, and all its versions must have the "
                f"same format for a server to load them. Received: format={format!r}. "
                "Pass another directory."
            )


def _rename_to_next_version(staging_directory: Path, base_directory: Path) -> Path:
    while True:
        version_number = max(list_versions(base_directory), default=0) + 1
        version_directory = base_directory / str(version_number)
        try:
            return staging_directory.rename(version_directory)
        except OSError:
            if not version_directory.exists():  # If it exists, a concurrent export created it.
                raise


def _import_writer(format: str) -> Callable[..., None]:
    """Import only the writer of `format`, because the others may need a missing extra."""
    if format == "openvino":
        from keras_ese.export.openvino import write_openvino

        return write_openvino
    if format == "onnx":
        from keras_ese.export.onnx import write_onnx

        return write_onnx
    from keras_ese.export.saved_model import write_saved_model

    return write_saved_model
