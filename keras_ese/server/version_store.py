"""Loading and unloading of the versions of one served model."""

import gc
import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_ese.errors import ModelError
from keras_ese.runtimes.manifest import (
    MANIFEST_FILENAME,
    list_versions,
    read_manifest,
    validate_base_directory,
)
from keras_ese.runtimes.saved_model import SavedModelSession
from keras_ese.runtimes.signatures import WARMUP_REQUESTS_PATH, Signature
from keras_ese.runtimes.tensor_proto import read_tensor_proto

logger = logging.getLogger(__name__)

MAX_PINNED_VERSIONS = 4
_LOAD_RETRY_INTERVAL_SECONDS = 60


class LoadedVersion(NamedTuple):
    """A version of the model that is ready to serve."""

    number: int
    session: SavedModelSession


class VersionStore:
    """The versions of an export. The latest is always loaded, and the others on request.

    Of the versions that requests pin, the `MAX_PINNED_VERSIONS` most recently used stay in memory.
    The dictionaries are copied on write, so that request threads can read them without a lock.

    Args:
        directory: The export's base directory. The constructor loads its latest version.

    Attributes:
        latest_version: The version for requests that name none, or `None` if all were deleted.

    Raises:
        ModelError: If `directory` has no version, or its latest version cannot be loaded.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.latest_version: LoadedVersion | None = None
        self._pinned_versions: dict[int, LoadedVersion] = {}
        self._last_use_times: dict[int, float] = {}
        self._statuses: dict[int, ModelVersionStatus] = {}
        self._next_retry_times: dict[int, float] = {}
        self._load_lock = threading.Lock()
        validate_base_directory(directory)
        if not list_versions(directory):
            raise ModelError(
                f"{directory} contains no numbered version. Create one with `keras-ese export`."
            )
        self.refresh_versions()

    def refresh_versions(self) -> None:
        """Switch to the version with the highest number, and unload the deleted versions.

        The previous version serves requests until the new one has been warmed up.

        Raises:
            ModelError: If the new version cannot be loaded. The previous version then stays active,
                and the new one is skipped for `_LOAD_RETRY_INTERVAL_SECONDS`.
        """
        with self._load_lock:
            paths = list_versions(self._directory)
            self._pinned_versions = {
                number: version
                for number, version in self._pinned_versions.items()
                if number in paths
            }
            previous_number = self.latest_version.number if self.latest_version else None
            number = max(paths, default=None)
            if number == previous_number:
                return
            if number is None:
                self.latest_version = None
                logger.info("%s: no version to serve", self._directory)
            elif version := self._load_version(number, paths[number]):
                self.latest_version = version
                logger.info("%s: serving version %d", self._directory, number)
            else:
                return
        gc.collect()  # A session is freed once no request references it.

    def get_version(self, number: int) -> LoadedVersion | None:
        """Return a version, after loading it if necessary, or `None` if it cannot be served."""
        version = self._pinned_versions.get(number) or self._pin_version(number)
        if version:
            self._last_use_times[number] = time.monotonic()
        return version

    def get_statuses(self) -> dict[int, ModelVersionStatus]:
        """Return the status of each version by number. One that loads on request is available."""
        existing_numbers = list_versions(self._directory).keys()
        latest_number = self.latest_version.number if self.latest_version else -1
        statuses = {}
        for number in {*existing_numbers, *self._statuses}:
            status = self._statuses.get(number)
            if status is None or status.state == ModelVersionStatus.AVAILABLE:
                if number == latest_number or (
                    number < latest_number and number in existing_numbers
                ):
                    state = "AVAILABLE"
                else:
                    state = "START" if number in existing_numbers else "END"
                status = ModelVersionStatus(version=number, state=state, status={})
            statuses[number] = status
        return statuses

    def _find_loaded_version(self, number: int) -> LoadedVersion | None:
        latest = self.latest_version  # Read once, because the polling thread replaces it.
        return latest if latest and latest.number == number else self._pinned_versions.get(number)

    def _pin_version(self, number: int) -> LoadedVersion | None:
        path = list_versions(self._directory).get(number)
        if path is None:
            return self._find_loaded_version(number)
        with self._load_lock:
            version = None
            with suppress(ModelError):  # The version's status has the error.
                version = self._load_version(number, path)
            if version:
                others = sorted(
                    self._pinned_versions.keys() - {number},
                    key=lambda other: -self._last_use_times.get(other, 0),
                )[: MAX_PINNED_VERSIONS - 1]
                kept_versions = {other: self._pinned_versions[other] for other in others}
                self._pinned_versions = kept_versions | {number: version}
            return version

    def _load_version(self, number: int, path: Path) -> LoadedVersion | None:
        """Load a version unless it is loaded. Return `None` if it failed too recently to retry."""
        if version := self._find_loaded_version(number):
            return version
        if time.monotonic() < self._next_retry_times.get(number, 0):
            return None
        self._set_state(number, "LOADING")
        try:
            session = _load_session(path)
        except ModelError as error:
            self._set_state(number, "END", error_code="UNKNOWN", error_message=str(error))
            self._next_retry_times[number] = time.monotonic() + _LOAD_RETRY_INTERVAL_SECONDS
            raise
        self._set_state(number, "AVAILABLE")
        return LoadedVersion(number, session)

    def _set_state(self, number: int, state: str, **status_fields: str) -> None:
        status = ModelVersionStatus(version=number, state=state, status=status_fields)
        self._statuses = self._statuses | {number: status}


def _load_session(version_directory: Path) -> SavedModelSession:
    """Load a version and run its warm-up requests."""
    if (version_directory / MANIFEST_FILENAME).is_file():
        export_format = read_manifest(version_directory)["format"]
        if export_format != "savedmodel":
            raise ModelError(
                f"{version_directory} has format={export_format!r}, which cannot be served. "
                "Export the model with format='savedmodel'."
            )
    session = SavedModelSession(version_directory)
    warmup_path = version_directory / WARMUP_REQUESTS_PATH
    if warmup_path.is_file():
        try:
            _run_warmup_requests(session, warmup_path)
        except Exception as error:  # As in TF Serving, any warm-up error fails the load.
            raise ModelError(f"{version_directory}: warm-up failed: {error!r:.300}") from error
    return session


def _run_warmup_requests(session: SavedModelSession, path: Path) -> None:
    for record in tf.data.TFRecordDataset(str(path)):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        inputs = {name: read_tensor_proto(tensor) for name, tensor in request.inputs.items()}
        session.run(request.model_spec.signature_name or Signature.DEFAULT, inputs)
