"""The transport for TF Serving's REST API. It does not import TensorFlow."""

from base64 import b64encode
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import numpy as np
import orjson
import urllib3
from urllib3 import exceptions

from keras_ese.runtimes.protocol import HTTP_STATUS_BY_GRPC_CODE, NamedArrays, RpcError

_GRPC_CODE_BY_HTTP_STATUS = {
    **{status: code for code, status in reversed(HTTP_STATUS_BY_GRPC_CODE.items())},
    413: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",  # A proxy returns this while its upstream server restarts.
}
_CONNECTION_POOL_SIZE = 64


class RestTransport:
    """A `Transport` over a pool of HTTP connections.

    Args:
        url: The model's URL, with or without the suffix `:predict`.
        ca_file: A PEM file of certificate authorities to trust, or `None` for the default ones.
        headers: HTTP headers to send with every request.
    """

    def __init__(self, url: str, ca_file: str | Path | None, headers: Mapping[str, str]) -> None:
        self._url = url.removesuffix("/").removesuffix(":predict") + ":predict"
        self._pool = urllib3.PoolManager(
            headers={"Content-Type": "application/json", **headers},
            maxsize=_CONNECTION_POOL_SIZE,
            retries=False,
            ca_certs=str(ca_file) if ca_file else None,
        )

    def predict(self, signature: str, inputs: NamedArrays, timeout: float) -> NamedArrays:
        columns = {name: values.tolist() for name, values in inputs.items()}
        body = orjson.dumps({"signature_name": signature, "inputs": columns}, default=_encode_bytes)
        try:
            response = self._pool.request(
                "POST", self._url, body, timeout=urllib3.Timeout(timeout), redirect=False
            )
        except (exceptions.NewConnectionError, exceptions.ProtocolError) as error:
            raise RpcError("UNAVAILABLE", f"connection failed: {error.__context__}") from None
        except exceptions.TimeoutError:
            raise RpcError("DEADLINE_EXCEEDED", f"no response within {timeout:.3g} s") from None
        except exceptions.HTTPError as error:
            raise RpcError("UNKNOWN", str(error)) from None
        return _parse_response(response)

    def close(self) -> None:
        self._pool.clear()


def _encode_bytes(data: bytes) -> dict[str, str]:
    return {"b64": b64encode(data).decode()}


def _parse_response(response: urllib3.BaseHTTPResponse) -> NamedArrays:
    error_code = _GRPC_CODE_BY_HTTP_STATUS.get(response.status, "UNKNOWN")
    try:
        content = orjson.loads(response.data)
        if response.status != HTTPStatus.OK:
            raise RpcError(error_code, str(content["error"]))
        return {name: np.array(values) for name, values in content["outputs"].items()}
    except ValueError, LookupError, TypeError, AttributeError:
        message = (
            f"the response is HTTP {response.status}, and not TF Serving's JSON: "
            f"{response.data[:100]!r}"
        )
        raise RpcError(error_code, message) from None
