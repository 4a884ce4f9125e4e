"""Retries with exponential backoff while a server is unavailable."""

import random
import time

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential,
)

from keras_ese.client.transport import Transport
from keras_ese.runtimes.protocol import NamedArrays, RpcError

_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_MIN_TIMEOUT_SECONDS = 1e-3
_EXPONENTIAL_BACKOFF = wait_exponential(_INITIAL_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS)


class RetryingTransport:
    """A `Transport` that retries `UNAVAILABLE` errors. Its `timeout` covers all attempts.

    Args:
        transport: The transport that sends each attempt.
        max_retries: The maximum number of attempts after the first.
    """

    def __init__(self, transport: Transport, max_retries: int) -> None:
        self._transport = transport
        self._max_retries = max_retries

    def predict(self, signature: str, inputs: NamedArrays, timeout: float) -> NamedArrays:
        deadline = time.monotonic() + timeout

        def send_request() -> NamedArrays:
            remaining_seconds = max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS)
            return self._transport.predict(signature, inputs, remaining_seconds)

        retrying = Retrying(
            retry=retry_if_exception(_is_unavailable),
            wait=_compute_backoff_seconds,
            stop=stop_after_attempt(self._max_retries + 1) | stop_before_delay(timeout),
            reraise=True,
        )
        return retrying(send_request)

    def close(self) -> None:
        self._transport.close()


def _is_unavailable(error: BaseException) -> bool:
    return isinstance(error, RpcError) and error.code == "UNAVAILABLE"


def _compute_backoff_seconds(retry_state: RetryCallState) -> float:
    # The jitter keeps clients that failed at the same time from retrying at the same time.
    return _EXPONENTIAL_BACKOFF(retry_state) * random.uniform(0.5, 1.5)
