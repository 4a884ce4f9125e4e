"""The `keras-ese train` command."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import open_progress_bar, print_result, suppress_stderr
from keras_ese.cli.options import ChannelOption, JsonFlag, PageOption

# The shell's convention for a process that SIGINT ended: 128 + 2.
_INTERRUPTED_EXIT_CODE = 130


def train(
    data: Annotated[
        Path, typer.Argument(help="A dataset directory, an annotation file or a YAML config.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The run directory to create. It will hold model.keras.")
    ],
    minutes: Annotated[
        float | None, typer.Option(help="The time budget of the whole run; 15 by default.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(help="The backbone network, such as yolo_v8_xs or resnet18.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable."),
    ] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model. Settings that are not given are derived from the data."""
    from keras_ese.pipelines.training_run.api import open_run
    from keras_ese.pipelines.training_run.config import parse_overrides

    flags = {"backbone": backbone, "page": page, "read_channels": channels or None}
    settings = {name: value for name, value in flags.items() if value is not None}
    settings |= parse_overrides(overrides or ())
    with open_run(data, output_directory, minutes=minutes, settings=settings, resume=resume) as run:
        # Import TensorFlow here to hide its start-up messages, but not the log of the run.
        with suppress_stderr():
            import_module("keras_ese.pipelines.training_run.runner")

        if run.role == "follower":  # Only the chief has progress and a report to print.
            run.execute()
            return
        with open_progress_bar("Training") as update_bar:
            report = run.execute(
                lambda progress, row: update_bar(progress, f"loss {row['loss']:.3f}")
            )
    print_result(report, as_json)
    if not report["finished"]:
        raise typer.Exit(_INTERRUPTED_EXIT_CODE)
