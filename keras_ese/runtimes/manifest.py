"""The directory layout and the manifest that all export formats have in common.

An export is a base directory of numbered version directories, as TF Serving expects. Each version
directory contains the model files and a JSON manifest with the format and the model's metadata.
"""

import json
import re
from pathlib import Path
from typing import Any

from keras_ese import __version__
from keras_ese.common.validation import validate_format_version
from keras_ese.errors import ModelError
from keras_ese.inference.model_info import ModelInfo

FORMAT_VERSION = 3
MANIFEST_FILENAME = "keras_ese.json"
EXPORT_FORMATS = ("savedmodel", "openvino", "onnx")

_VERSION_NAME_PATTERN = re.compile(r"[0-9]{1,18}")


def list_versions(base_directory: Path) -> dict[int, Path]:
    """List the entries of `base_directory` that TF Serving treats as versions.

    Returns:
        Each entry's path by version number. It is empty if `base_directory` is not a directory.
    """
    if not base_directory.is_dir():
        return {}
    return {
        int(path.name): path
        for path in base_directory.iterdir()
        if _VERSION_NAME_PATTERN.fullmatch(path.name)
    }


def find_version(path: Path) -> Path | None:
    """Resolve a base directory or a version directory to a version directory.

    Returns:
        `path` if it has a manifest, else its latest version if that has a manifest, else `None`.
    """
    if _has_manifest(path):
        return path
    if versions := list_versions(path):
        latest_version = versions[max(versions)]
        if _has_manifest(latest_version):
            return latest_version
    return None


def validate_base_directory(directory: Path) -> None:
    """Raise `ModelError` if `directory` is a version directory instead of a base directory."""
    if _has_manifest(directory):
        raise ModelError(
            f"Expected an export's base directory, but {directory} is a version directory. "
            f"Pass the folder above it: {directory.absolute().parent}."
        )


def serialize_manifest(info: ModelInfo, **fields: str) -> str:
    """Serialize a manifest as JSON.

    Args:
        info: The model's metadata.
        **fields: Additional top-level keys, such as `format` or `model_id`.
    """
    versions = {"format_version": FORMAT_VERSION, "keras_ese_version": __version__}
    return json.dumps(versions | fields | {"info": info.get_config()})


def parse_manifest(text: str | bytes, source: object) -> dict[str, Any]:
    """Parse the output of `serialize_manifest`.

    Args:
        text: The JSON document.
        source: The path or URL that `text` came from, for error messages.

    Returns:
        The manifest's keys and values, with a `ModelInfo` as `"info"`.

    Raises:
        ModelError: If the manifest is corrupt, or was written by a newer release.
    """
    try:
        manifest = json.loads(text)
        validate_format_version(source, manifest["format_version"], FORMAT_VERSION, ModelError)
        return manifest | {"info": ModelInfo.from_config(manifest["info"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{source}: the export's manifest is damaged: {error!r}. Export the model again."
        ) from error


def read_manifest(version_directory: Path) -> dict[str, Any]:
    """Read the manifest file in `version_directory` with `parse_manifest`."""
    path = version_directory / MANIFEST_FILENAME
    return parse_manifest(path.read_bytes(), path)


def _has_manifest(directory: Path) -> bool:
    return (directory / MANIFEST_FILENAME).is_file()
