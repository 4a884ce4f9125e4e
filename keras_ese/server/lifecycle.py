"""Startup and shutdown of the gRPC server, the REST server and the version polling thread."""

import logging
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import grpc
import uvicorn

from keras_ese.errors import ConfigError, EseError, ServingError
from keras_ese.server.grpc_api import GrpcServicer
from keras_ese.server.model_manager import ModelManager
from keras_ese.server.rest_api import create_rest_app
from keras_ese.server.version_store import VersionStore

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_SECONDS = 10
# In addition to one thread per queued request: for running, status and rejected requests.
_EXTRA_GRPC_THREADS = 8


class ServerUrls(NamedTuple):
    """The URLs of a served model. `keras_ese.load` accepts either.

    Attributes:
        grpc: The URL for the gRPC API, such as `grpc://127.0.0.1:8500/leaves`.
        rest: The URL for the REST API, such as `http://127.0.0.1:8501/v1/models/leaves`.
    """

    grpc: str
    rest: str


class TlsFiles(NamedTuple):
    """The server's TLS credentials.

    Attributes:
        certificate: The PEM file of the certificate chain.
        key: The PEM file of the private key.
    """

    certificate: Path
    key: Path


@contextmanager
def serve(
    directory: str | Path,
    name: str,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    rest_port: int = 0,
    max_body: int = 256 * 2**20,
    max_queue: int = 64,
    poll_seconds: float = 1.0,
    tls: TlsFiles | None = None,
    labels: Mapping[str, int] | None = None,
) -> Iterator[ServerUrls]:
    """Serve a SavedModel export over TF Serving's gRPC and REST APIs, within a `with` block.

    The server runs on background threads. It serves the version with the highest number, and
    switches to a new version once that has been loaded and warmed up. An older version is loaded
    when a request names it.

    Args:
        directory: The export's base directory, which contains the numbered versions.
        name: The model's name in URLs. It may contain letters, digits, `_`, `-` and `.`.
        host: The address to listen on. The server has no authentication.
        port: The gRPC port. 0 selects a free port.
        rest_port: The REST port. 0 selects a free port.
        max_body: The maximum size of a request, in bytes.
        max_queue: The maximum number of waiting requests. Further requests fail with the status
            `UNAVAILABLE`.
        poll_seconds: The interval between checks for a new version, in seconds.
        tls: The certificate and key for both ports. By default, connections are not encrypted.
        labels: The version number of each label, such as `{"stable": 3}` for URLs that end with
            `/labels/stable`.

    Yields:
        The model's URLs, as the attributes `grpc` and `rest`.

    Raises:
        ConfigError: If `name` or `labels` is invalid.
        ModelError: If `directory` has no version, or its latest version cannot be loaded.
        ServingError: If a port cannot be opened.

    Example:
        ```python
        version_directory = keras_ese.load("nuclei").export("serving/nuclei")
        with keras_ese.serve(version_directory.parent, "nuclei") as urls:
            instances = keras_ese.load(urls.grpc).segment("cells.png")
        ```
    """
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(
            f"`name` must consist of letters, digits, '_', '-' and '.'. Received: name={name!r}."
        )
    versions = VersionStore(Path(directory).expanduser())
    manager = ModelManager(versions, name, max_queue, labels or {})
    url_host = f"[{host}]" if ":" in host else host
    grpc_scheme, rest_scheme = ("grpcs", "https") if tls else ("grpc", "http")
    with (
        _run_grpc_server(manager, url_host, port, max_body, max_queue, tls) as bound_grpc_port,
        _run_rest_server(manager, host, rest_port, max_body, tls) as bound_rest_port,
        _poll_for_versions(versions, poll_seconds),
    ):
        yield ServerUrls(
            f"{grpc_scheme}://{url_host}:{bound_grpc_port}/{name}",
            f"{rest_scheme}://{url_host}:{bound_rest_port}/v1/models/{name}",
        )


@contextmanager
def _run_grpc_server(
    manager: ModelManager, host: str, port: int, max_body: int, max_queue: int, tls: TlsFiles | None
) -> Iterator[int]:
    """Run the gRPC server within the block, and yield its port."""
    # With SO_REUSEPORT, a second server on this port would silently receive half the connections.
    options = [("grpc.max_receive_message_length", max_body), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(max_queue + _EXTRA_GRPC_THREADS), options=options)
    GrpcServicer(manager).add_to_server(server)
    address = f"{host}:{port}"
    try:
        if tls:
            key_pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
            bound_port = server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))
        else:
            bound_port = server.add_insecure_port(address)
    except RuntimeError:
        tls_hint = f", and that {tls.key} is the key of {tls.certificate}" if tls else ""
        raise ServingError(
            f"Cannot listen on {address} for gRPC. Check that the port is not in use{tls_hint}."
        ) from None
    server.start()
    try:
        yield bound_port
    finally:
        server.stop(_SHUTDOWN_GRACE_SECONDS).wait()


@contextmanager
def _run_rest_server(
    manager: ModelManager, host: str, port: int, max_body: int, tls: TlsFiles | None
) -> Iterator[int]:
    """Run the REST server within the block, and yield its port."""
    config = uvicorn.Config(
        create_rest_app(manager, max_body),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    config.load()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ServingError(f"Cannot listen on {host}:{port} for REST: {error.strerror}.") from None
    # With Nagle's algorithm, each response body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


@contextmanager
def _poll_for_versions(versions: VersionStore, interval_seconds: float) -> Iterator[None]:
    """Load new versions on a background thread within the block."""
    stop_event = threading.Event()

    def poll_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                versions.refresh_versions()
            except (EseError, OSError) as error:
                logger.error("%s", error)

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
