"""The predictor for a model on a server."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from keras_ese.client.transport import Transport
from keras_ese.common.concurrency import prefetch_map
from keras_ese.errors import ConfigError, ServingError
from keras_ese.inference.predictor import ImageRequest, Predictor
from keras_ese.results.instances import Instances
from keras_ese.runtimes.manifest import parse_manifest
from keras_ese.runtimes.protocol import NamedArrays, RpcError
from keras_ese.runtimes.signature_predictor import SignaturePredictor
from keras_ese.runtimes.signatures import Signature

logger = logging.getLogger(__name__)

_ADDRESS_REGEX = r"(?P<address>(?:\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::[0-9]{1,5})?)"
_MODEL_REGEX = r"(?P<name>[\w.-]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>\w+))?"
_GRPC_URL_PATTERN = re.compile(rf"grpc(?P<tls>s?)://{_ADDRESS_REGEX}/{_MODEL_REGEX}/?")
_REST_URL_PATTERN = re.compile(
    rf"https?://{_ADDRESS_REGEX}(?:/[\w.~-]+)*/v1/models/{_MODEL_REGEX}(?::predict|/)?"
)
# During a rollout behind a load balancer, responses alternate between two versions.
_MAX_MODEL_CHANGES = 10


@dataclass(frozen=True)
class ClientOptions:
    """The keyword arguments that `keras_ese.load` accepts with a URL.

    Attributes:
        timeout: The maximum duration of a request, including its retries, in seconds.
        retries: The maximum number of retries while the server is unavailable.
        concurrency: The maximum number of concurrent requests for a list of images.
        compact: Whether to request coefficients instead of polygons for JPEG and PNG files, and
            decode them locally. Responses are smaller, and polygons omit contour refinement.
        ca_file: A PEM file of certificate authorities to trust instead of the default ones.
        headers: Headers to send with every request, such as a token for an authenticating proxy.
    """

    timeout: float = 60.0
    retries: int = 5
    concurrency: int = 4
    compact: bool = False
    ca_file: str | Path | None = None
    headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not (self.timeout > 0 and self.retries >= 0 and self.concurrency >= 1):
            raise ConfigError(
                "`timeout` must be positive, `retries` at least 0 and `concurrency` at least 1. "
                f"Received: timeout={self.timeout}, retries={self.retries}, "
                f"concurrency={self.concurrency}."
            )


class _ModelChangedError(Exception):
    """A response whose `model_id` differs from that of the client's metadata and codec."""


class Client(Predictor):
    """A thread-safe predictor for a model on TF Serving or on `keras_ese.serve`.

    The client switches to a new version when the server does, unless the URL pins a version. If
    the new version has different classes, `segment` raises `ServingError` instead.

    Args:
        url: `grpc://HOST:PORT/NAME` or `http://HOST:PORT/v1/models/NAME`, with `grpcs` or `https`
            for TLS. It may end with `/versions/NUMBER` or `/labels/LABEL`.
        options: The timeout, retry and TLS settings.

    Attributes:
        model_id: A hash of the served model's graph, weights and metadata.

    Raises:
        ConfigError: If `url` is invalid.
        ServingError: If the server is unreachable, or does not serve a keras-ese export at `url`.

    Example:
        ```python
        with keras_ese.load("grpc://localhost:8500/leaves", timeout=10) as client:
            instances = client.segment("leaf.jpg")
        ```
    """

    def __init__(self, url: str, options: ClientOptions) -> None:
        self.url = url
        self._options = options
        self._transport = _create_transport(url, options)
        self._set_model(*self._fetch_model())

    def run(self, pixels: np.ndarray, min_score: float, levels: np.ndarray) -> NamedArrays:
        return self._run_on_one_version(lambda predictor: predictor.run(pixels, min_score, levels))

    def close(self) -> None:
        """Close the connections to the server."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _segment_one(self, image: ImageRequest, min_score: float | None) -> Instances:
        return self._run_on_one_version(lambda predictor: predictor._segment_one(image, min_score))

    def _segment_many(
        self, images: Iterable[ImageRequest], min_score: float | None
    ) -> list[Instances]:
        thread_count = self._options.concurrency
        segment_image = partial(self._segment_one, min_score=min_score)
        return list(prefetch_map(segment_image, images, 2 * thread_count, thread_count))

    def _run_on_one_version[T](self, operation: Callable[[SignaturePredictor], T]) -> T:
        """Restart `operation` if the model changes, so that its result comes from one model."""
        for _ in range(_MAX_MODEL_CHANGES):
            try:
                return operation(self._predictor)
            except _ModelChangedError:
                predictor, model_id = self._fetch_model()
            old_classes = (self.info.class_names, self.info.category_ids)
            if (predictor.info.class_names, predictor.info.category_ids) != old_classes:
                raise ServingError(
                    f"{self.url} now serves a model with other classes "
                    f"({', '.join(predictor.info.class_names)}). Call `load` again to use it."
                )
            if model_id != self.model_id:
                logger.info("%s now serves another version, model_id=%s.", self.url, model_id)
            self._set_model(predictor, model_id)
        raise ServingError(
            f"The model at {self.url} changed {_MAX_MODEL_CHANGES} times during one prediction. "
            "Add /versions/N to the URL to pin a version."
        )

    def _set_model(self, predictor: SignaturePredictor, model_id: str) -> None:
        self._predictor = predictor
        self.info = predictor.info
        self.model_id = model_id

    def _fetch_model(self) -> tuple[SignaturePredictor, str]:
        """Return a predictor that is bound to the currently served model, and its `model_id`."""
        try:
            metadata = self._send_request(Signature.INFO, {"row": np.zeros(1, np.int32)})
        except RpcError as error:
            if error.code in ("FAILED_PRECONDITION", "INVALID_ARGUMENT"):
                hint = (
                    "Declare the label in the server's models.config, or with `serve --label`."
                    if "version label" in error.message
                    else "Check that the model is a keras-ese export."
                )
                raise RpcError(error.code, f"{error.message.removesuffix('.')}. {hint}") from None
            raise
        if not {"description", "model_id"} <= metadata.keys():
            raise ServingError(
                f"{self.url} does not serve a keras-ese export: its `info` signature has the "
                f"outputs {sorted(metadata)}, and must have `description` and `model_id`."
            )
        manifest = parse_manifest(metadata["description"][0], self.url)

        def run_signature(signature: str, inputs: NamedArrays) -> NamedArrays:
            outputs = self._send_request(signature, inputs)
            if outputs["model_id"][0] != metadata["model_id"][0]:
                raise _ModelChangedError
            return outputs

        predictor = SignaturePredictor(run_signature, manifest["info"], self._options.compact)
        return predictor, manifest["model_id"]

    def _send_request(self, signature: str, inputs: NamedArrays) -> NamedArrays:
        try:
            return self._transport.predict(signature, inputs, self._options.timeout)
        except RpcError as error:
            raise RpcError(error.code, f"{self.url}: {error.message}") from None


def _create_transport(url: str, options: ClientOptions) -> Transport:
    # `keras_ese.load` imports this module for local models too, and these imports are slow.
    from keras_ese.client.retrying_transport import RetryingTransport

    transport: Transport
    if url_match := _GRPC_URL_PATTERN.fullmatch(url):
        from keras_ese.client.grpc_transport import GrpcTransport

        transport = GrpcTransport(url_match, options.ca_file, options.headers or {})
    elif _REST_URL_PATTERN.fullmatch(url):
        from keras_ese.client.rest_transport import RestTransport

        transport = RestTransport(url, options.ca_file, options.headers or {})
    elif "@" in url:  # The message omits the URL, because it contains credentials.
        raise ConfigError(
            "A model URL must not contain a user name or password. Pass credentials to `load` "
            "in `headers`."
        )
    else:
        raise ConfigError(
            f"{url} is not a valid model URL. Expected grpc://HOST:PORT/NAME or "
            "http://HOST:PORT/v1/models/NAME, with grpcs or https for TLS."
        )
    return RetryingTransport(transport, options.retries)
