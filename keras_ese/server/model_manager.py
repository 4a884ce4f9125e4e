"""Request routing and queuing for one served model."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.error_codes_pb2 import Code
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec

from keras_ese.errors import ConfigError
from keras_ese.runtimes.protocol import NamedArrays, RpcError
from keras_ese.runtimes.signatures import Signature
from keras_ese.server.version_store import LoadedVersion, VersionStore

MAX_REQUEST_ROWS = 1000
# The network uses all CPU cores but decoding does not, so a second request overlaps with the first.
_MAX_RUNNING_REQUESTS = 2


class ResolvedSignature(NamedTuple):
    """The version and the signature that a request addresses."""

    version: LoadedVersion
    name: str

    @property
    def definition(self) -> SignatureDef:
        """The names, dtypes and shapes of the signature's inputs and outputs."""
        return self.version.session.signatures[self.name]

    def validate_input_names(self, input_names: Collection[str]) -> None:
        """Raise `RpcError` unless `input_names` are exactly the signature's inputs."""
        if set(input_names) != set(self.definition.inputs):
            raise RpcError(
                "INVALID_ARGUMENT",
                f"Signature {self.name} requires the inputs {sorted(self.definition.inputs)}. "
                f"Received: {sorted(input_names)}.",
            )


class ModelManager:
    """The versions of an export and their request queue, for both the gRPC and REST APIs.

    Errors about an unknown model, version, label or signature use TF Serving's codes and wording.

    Args:
        versions: The versions to serve.
        name: The model's name in requests.
        max_queue: The maximum number of requests that wait while others run.
        labels: The version number of each label.

    Raises:
        ConfigError: If a label is invalid, or its version cannot be served.
    """

    def __init__(
        self, versions: VersionStore, name: str, max_queue: int, labels: Mapping[str, int]
    ) -> None:
        self.name = name
        self._versions = versions
        self._labels = dict(labels)
        self._queue_slots = threading.Semaphore(_MAX_RUNNING_REQUESTS + max_queue)
        self._execution_slots = threading.Semaphore(_MAX_RUNNING_REQUESTS)
        for label, number in labels.items():
            if not re.fullmatch(r"\w+", label, re.ASCII):
                raise ConfigError(
                    f"A label must consist of letters, digits and '_'. Received: {label!r}."
                )
            if not versions.get_version(number):
                raise ConfigError(
                    f"The label {label} names version {number!r}, which is missing or damaged."
                )

    @contextmanager
    def acquire_queue_slot(self) -> Iterator[None]:
        """Hold a slot in the request queue within the block, or raise `RpcError` if it is full."""
        if not self._queue_slots.acquire(blocking=False):
            raise RpcError("UNAVAILABLE", "The server's request queue is full. Retry later.")
        try:
            yield
        finally:
            self._queue_slots.release()

    def resolve_signature(self, model_spec: ModelSpec) -> ResolvedSignature:
        """Look up the signature that `model_spec` names.

        Raises:
            RpcError: If the model, version, label or signature is not served.
        """
        version = self._resolve_version(model_spec)
        name = model_spec.signature_name or Signature.DEFAULT.value
        if name not in version.session.signatures:
            raise RpcError("FAILED_PRECONDITION", f'Serving signature key "{name}" not found.')
        return ResolvedSignature(version, name)

    def predict(
        self,
        signature: ResolvedSignature,
        inputs: NamedArrays,
        output_names: Sequence[str] = (),
        is_request_active: Callable[[], bool] = lambda: True,
    ) -> NamedArrays:
        """Wait for an execution slot, and run a signature.

        Args:
            signature: The result of `resolve_signature`.
            inputs: The signature's inputs by name, each with a leading batch dimension.
            output_names: The outputs to compute. The default is all of them.
            is_request_active: Called after the wait. If it returns false, nothing is run.

        Returns:
            The outputs by name.

        Raises:
            RpcError: If the request is invalid, has expired or fails in the graph.
        """
        available_names = signature.definition.outputs
        if len(set(output_names) & set(available_names)) != len(output_names):
            raise RpcError(
                "INVALID_ARGUMENT",
                f"output_filter has an unknown or repeated name. Received: {list(output_names)}. "
                f"Choose from: {sorted(available_names)}.",
            )
        for name, values in inputs.items():
            if (row_count := len(np.atleast_1d(values))) > MAX_REQUEST_ROWS:
                raise RpcError(
                    "INVALID_ARGUMENT",
                    f"Input {name} must have at most {MAX_REQUEST_ROWS} rows. "
                    f"Received: {row_count} rows.",
                )
        with self._execution_slots:
            if not is_request_active():
                raise RpcError("DEADLINE_EXCEEDED", "The request expired in the queue.")
            try:
                return signature.version.session.run(signature.name, inputs, output_names)
            except tf.errors.OpError as error:
                # The rest of the message lists graph nodes and the exporter's stack trace.
                reason = error.message.partition("\n\t [[")[0].strip().splitlines()[-1]
                raise RpcError(Code.Name(error.error_code), reason) from None
            except ValueError as error:
                raise RpcError("INVALID_ARGUMENT", str(error)) from None

    def get_status(self, model_spec: ModelSpec) -> GetModelStatusResponse:
        """Return the status of the version in `model_spec`, or of all versions, latest first.

        Raises:
            RpcError: If the model or version is unknown.
        """
        is_pinned = model_spec.HasField("version")
        statuses = [
            status
            for number, status in sorted(self._versions.get_statuses().items(), reverse=True)
            if not is_pinned or number == model_spec.version.value
        ]
        if model_spec.name != self.name or not statuses:
            requested = f"version {model_spec.version.value}" if is_pinned else "any versions"
            raise RpcError("NOT_FOUND", f"Could not find {requested} of model {model_spec.name}")
        return GetModelStatusResponse(model_version_status=statuses)

    def get_metadata(self, model_spec: ModelSpec) -> GetModelMetadataResponse:
        """Return the signature definitions of the version in `model_spec`.

        Raises:
            RpcError: If the model, version or label is not served.
        """
        number, session = self._resolve_version(model_spec)
        response = GetModelMetadataResponse(
            model_spec={"name": self.name, "version": {"value": number}}
        )
        response.metadata["signature_def"].Pack(SignatureDefMap(signature_def=session.signatures))
        return response

    def _resolve_version(self, model_spec: ModelSpec) -> LoadedVersion:
        name = model_spec.name
        number = model_spec.version.value if model_spec.HasField("version") else None
        if label := model_spec.version_label:
            if name != self.name or label not in self._labels:
                raise RpcError("INVALID_ARGUMENT", f"Unrecognized servable version label: {label}")
            number = self._labels[label]
        if name == self.name:
            versions = self._versions
            if (
                version := versions.latest_version
                if number is None
                else versions.get_version(number)
            ):
                return version
        requested = f"Latest({name})" if number is None else f"Specific({name}, {number})"
        raise RpcError("NOT_FOUND", f"Servable not found for request: {requested}")
