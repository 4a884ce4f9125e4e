"""The `keras-ese serve` command."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import print_result, suppress_stderr
from keras_ese.cli.options import JsonFlag
from keras_ese.errors import ConfigError


def serve(
    directory: Annotated[Path, typer.Argument(help="The base directory of a SavedModel export.")],
    name: Annotated[
        str | None,
        typer.Option(help="The model's name in URLs. The default is the directory's name."),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The gRPC port. 0 selects a free port.")
    ] = 8500,
    rest_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The REST port. 0 selects a free port.")
    ] = 8501,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no authentication.")
    ] = "127.0.0.1",
    max_body_mb: Annotated[
        int, typer.Option(min=1, max=2047, help="The maximum request size, in MiB.")
    ] = 256,
    max_queue: Annotated[
        int, typer.Option(min=0, help="The maximum number of waiting requests.")
    ] = 64,
    tls: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="CERTIFICATE KEY", help="PEM files that enable TLS."),
    ] = None,
    label_assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--label", metavar="LABEL=VERSION", help="Serve a version at /labels/LABEL. Repeatable."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve an export over gRPC and REST, as TF Serving does."""
    labels = dict(map(_parse_label, label_assignments or ()))
    with suppress_stderr():
        import tensorflow as tf

        from keras_ese.server import lifecycle

        tf.config.list_physical_devices()  # GPU discovery also logs to stderr.

    # Handle SIGTERM like Ctrl-C, so that the server shuts down gracefully.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = lifecycle.serve(
        directory,
        name or directory.resolve().name,
        host=host,
        port=port,
        rest_port=rest_port,
        max_body=max_body_mb * 2**20,
        max_queue=max_queue,
        tls=lifecycle.TlsFiles(*tls) if tls else None,
        labels=labels,
    )
    with suppress(KeyboardInterrupt), server as urls:
        print_result(urls._asdict(), as_json)
        sys.stdout.flush()
        while True:
            time.sleep(3600)


def _parse_label(assignment: str) -> tuple[str, int]:
    label, _, number = assignment.partition("=")
    if not number.isdecimal():
        raise ConfigError(
            f"--label takes LABEL=VERSION, such as stable=3. Received: {assignment!r}."
        )
    return label, int(number)
