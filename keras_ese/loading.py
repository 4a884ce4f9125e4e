"""Loading of a model from a file, a preset, an export or a server."""

import hashlib
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_ese.client.client import Client, ClientOptions
from keras_ese.common.files import walk_files
from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError, ModelError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.runtimes.loading import load_export
from keras_ese.runtimes.manifest import find_version

if TYPE_CHECKING:
    from keras_ese.segmenter import Segmenter

PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.keras")}

# Journals, indexes and shards store fingerprints, and a change to these constants invalidates all
# of their results. Raise the revision only in a release that changes the results of stored models.
_RESULTS_REVISION = "0.1.0"
# A field that is added to `ModelInfo` is not listed: the hash of the model's files covers it.
_HASHED_FIELDS = (
    "class_names",
    "category_ids",
    "codec",
    "scaling",
    "min_score",
    "max_detections",
    "largest_object",
)
_HASHED_NESTED_FIELDS = {
    "codec": ("signature", "basis_name", "center", "mean", "basis"),
    "scaling": ("long_side", "scale", "channels", "intensity"),
}


def load(name: str | Path, **options: Any) -> Predictor:
    """Load a model, or connect to a server that serves one.

    Args:
        name: A `.keras` file, the directory of a training run, the directory of an export, a
            preset such as `"nuclei"`, or a server URL such as `"grpc://HOST:PORT/NAME"`. An
            existing file takes precedence over a preset of the same name.
        **options: For a URL only, the fields of `ClientOptions`: `timeout`, `retries`,
            `concurrency`, `compact`, `ca_file` and `headers`.

    Returns:
        A predictor, which has the method `segment` and the attribute `info`. For a `.keras` file,
        a training run or a preset, it is a `Segmenter`, which can also be trained and exported.

    Raises:
        ModelError: If the model does not exist, is corrupt, or is from a newer release.
        ConfigError: If the URL is malformed, an option is unknown, or `options` are passed
            without a URL.
        ServingError: If the server is unreachable or does not serve the model.

    Example:
        ```python
        import keras_ese as ese

        model = ese.load("nuclei")
        instances = model.segment("cells.png")
        ```
    """
    if isinstance(name, str) and "://" in name:
        option_names = [field.name for field in fields(ClientOptions)]
        for option_name in options:
            validate_choice("option", option_name, option_names)
        return Client(name, ClientOptions(**options))
    if options:
        raise ConfigError(
            f"Only a server's URL accepts options. Received: name={name}, with the options "
            f"{', '.join(options)}. Remove the options."
        )
    path = _resolve_model_path(name)
    return _load_keras_file(path) if path.is_file() else load_export(path)


def load_segmenter(name: str | Path) -> Segmenter:
    """Load a trainable model from a `.keras` file, a training run's directory or a preset.

    Raises:
        ModelError: If the model does not exist, is corrupt, or is an export.
    """
    path = _resolve_model_path(name)
    if not path.is_file():
        raise ModelError(
            f"{name} is an export, which cannot be trained. "
            "Pass a .keras file, a run directory or a preset."
        )
    return _load_keras_file(path)


def compute_fingerprint(name: str, model: Predictor, *options: object) -> str:
    """Compute a hash that is equal for prediction runs that produce the same results.

    It depends on the content of the model and on `options`. It does not depend on the model's path
    or URL, on the version of this package, or on metadata fields that a later release adds.

    Args:
        name: The argument that was passed to `load`.
        model: The predictor that `load(name)` returned.
        *options: Other values that affect the results. Their `repr` is hashed.

    Returns:
        A hexadecimal SHA-256 digest.
    """
    metadata = _select_hashed_metadata(model.info)
    digest = hashlib.sha256(repr((_RESULTS_REVISION, metadata, options)).encode())
    if isinstance(model, Client):
        digest.update(model.model_id.encode())
    else:
        path = _resolve_model_path(name)
        for file_path in walk_files(path) if path.is_dir() else [str(path)]:
            digest.update(Path(file_path).read_bytes())
    return digest.hexdigest()


def _select_hashed_metadata(info: ModelInfo) -> dict[str, Any]:
    config = info.get_config()
    for name, nested_names in _HASHED_NESTED_FIELDS.items():
        config[name] = {nested_name: config[name][nested_name] for nested_name in nested_names}
    return {name: config[name] for name in _HASHED_FIELDS}


def _resolve_model_path(name: str | Path) -> Path:
    """Resolve a model name to a `.keras` file or to the version directory of an export."""
    path = Path(name).expanduser()
    for keras_path in (path, path / "model.keras"):
        if keras_path.is_file():
            return keras_path
    if resolved_path := find_version(path) or PRESETS.get(str(name)):
        return resolved_path
    raise ModelError(
        f"{name} is not a model file, run directory, export or preset. "
        f"The presets are: {', '.join(PRESETS)}."
    )


def _load_keras_file(path: Path) -> Segmenter:
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is not a .keras file, or is truncated.")
    # TensorFlow is slow to import, and the other model formats do not all require it.
    import keras

    from keras_ese.segmenter import Segmenter

    try:
        model = keras.saving.load_model(path, safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise ModelError(f"{path} cannot be loaded: {str(error).splitlines()[0][:300]}") from error
    if not isinstance(model, Segmenter):
        raise ModelError(f"{path} contains a {type(model).__name__}, not a keras-ese Segmenter.")
    return model
