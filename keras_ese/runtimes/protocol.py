"""The types and status codes of TF Serving's protocol, for both the client and the server."""

import numpy as np

from keras_ese.errors import ServingError

type NamedArrays = dict[str, np.ndarray]

# Any other gRPC code maps to 500. An HTTP status maps back to the first code that has it.
HTTP_STATUS_BY_GRPC_CODE = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class RpcError(ServingError):
    """A failed request.

    Attributes:
        code: The name of the gRPC status code, such as `"NOT_FOUND"`. REST errors have one too.
        message: The description of the failure.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"
