"""The command `explore`."""

import socket
from typing import Annotated

import typer

from keras_ese.cli.console import load_model
from keras_ese.cli.index.options import IndexArgument
from keras_ese.errors import ServingError


def explore(
    path: IndexArgument,
    model: Annotated[
        str | None, typer.Option(help="The model that segments uploaded photos.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8765,
) -> None:
    """Serve a local web page for browsing an index and searching it by click or sketch."""
    import uvicorn

    from retrieval import ShapeIndex
    from retrieval.explorer.app import create_app

    with ShapeIndex(path, create=False) as index:
        app = create_app(index, load_model(model) if model else None)
        try:
            server_socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise ServingError(
                f"Port {port} is unavailable; choose another with --port."
            ) from error
        with server_socket:
            print(
                f"Open http://127.0.0.1:{server_socket.getsockname()[1]}/ (Ctrl-C stops)",
                flush=True,
            )
            uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([server_socket])
