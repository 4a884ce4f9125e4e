"""The transport for TF Serving's gRPC API."""

import re
from collections.abc import Mapping
from pathlib import Path

import grpc
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_ese.runtimes.protocol import NamedArrays, RpcError
from keras_ese.runtimes.tensor_proto import read_tensor_proto, write_tensor_proto

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The default, 4 MiB, is about 8,000 polygons.
    ("grpc.enable_http_proxy", 0),
    # By default, a channel waits up to two minutes before it reconnects to a restarted server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


class GrpcTransport:
    """A `Transport` over one gRPC channel.

    Args:
        url_match: The parsed URL, with the groups `tls`, `address`, `name`, `version` and `label`.
        ca_file: A PEM file of certificate authorities to trust, or `None` for the default ones.
        headers: Metadata to send with every request.
    """

    def __init__(
        self, url_match: re.Match[str], ca_file: str | Path | None, headers: Mapping[str, str]
    ) -> None:
        target = f"dns:///{url_match['address']}"
        if url_match["tls"]:
            root_certificates = Path(ca_file).read_bytes() if ca_file else None
            credentials = grpc.ssl_channel_credentials(root_certificates)
            self._channel = grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub = PredictionServiceStub(self._channel)
        self._metadata = [(name.lower(), value) for name, value in headers.items()]
        self._model_spec = ModelSpec(
            name=url_match["name"],
            version={"value": int(url_match["version"])} if url_match["version"] else None,
            version_label=url_match["label"],
        )

    def predict(self, signature: str, inputs: NamedArrays, timeout: float) -> NamedArrays:
        request = PredictRequest(model_spec=self._model_spec)
        request.model_spec.signature_name = signature
        for name, values in inputs.items():
            write_tensor_proto(request.inputs[name], values)
        try:
            response = self._stub.Predict(request, timeout, self._metadata)
        except grpc.RpcError as error:
            raise RpcError(error.code().name, error.details()) from None
        return {name: read_tensor_proto(tensor) for name, tensor in response.outputs.items()}

    def close(self) -> None:
        self._channel.close()
