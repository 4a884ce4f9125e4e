"""The `keras-ese demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import open_progress_bar, print_result, suppress_stderr
from keras_ese.cli.options import JsonFlag


def demo(
    parent_directory: Annotated[
        Path, typer.Option("--out", help="Each demo creates a numbered subdirectory here.")
    ] = Path("demo"),
    steps: Annotated[int, typer.Option(min=100, help="The number of training steps.")] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Train, export, segment, index and search on synthetic images; run the preset on a photo."""
    with suppress_stderr():
        from keras_ese.pipelines.demo import run_demo

    with open_progress_bar("Training") as update_bar:
        report = run_demo(parent_directory, steps, update_bar)
    print_result(report, as_json)
