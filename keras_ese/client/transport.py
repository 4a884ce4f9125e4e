"""The interface between the client and a network protocol."""

from typing import Protocol

from keras_ese.runtimes.protocol import NamedArrays


class Transport(Protocol):
    """A thread-safe connection to one model on a server."""

    def predict(self, signature: str, inputs: NamedArrays, timeout: float) -> NamedArrays:
        """Send a Predict request.

        Args:
            signature: The name of the signature to run.
            inputs: The signature's inputs by name, each with a leading batch dimension.
            timeout: The maximum time to wait for the response, in seconds.

        Returns:
            The signature's outputs by name.

        Raises:
            RpcError: If the server is unreachable or returns an error, or `timeout` expires.
        """

    def close(self) -> None:
        """Close all network connections."""
