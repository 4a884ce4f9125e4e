"""Selection of the runtime that an export's manifest specifies."""

from pathlib import Path

from keras_ese.errors import ModelError
from keras_ese.inference.predictor import Predictor
from keras_ese.runtimes.manifest import EXPORT_FORMATS, read_manifest


def load_export(version_directory: Path) -> Predictor:
    """Load one version of an export.

    Args:
        version_directory: A directory that contains a manifest.

    Returns:
        A predictor that runs in this process.

    Raises:
        ModelError: If the export is corrupt, or was written by a newer release.
    """
    manifest = read_manifest(version_directory)
    # Each runtime is slow to import or is an extra, so only the required one is imported.
    match manifest["format"]:
        case "savedmodel":
            from keras_ese.runtimes.saved_model import load_saved_model

            return load_saved_model(version_directory, manifest["info"])
        case "openvino":
            from keras_ese.runtimes.openvino import load_openvino

            return load_openvino(version_directory, manifest["info"])
        case "onnx":
            from keras_ese.runtimes.onnx import load_onnx

            return load_onnx(version_directory, manifest["info"])
    raise ModelError(
        f"{version_directory} is in the format {manifest['format']!r}, and this release supports "
        f"{', '.join(EXPORT_FORMATS)}. Upgrade keras-ese."
    )
