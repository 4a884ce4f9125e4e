"""The `keras-ese outline` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import drop_empty_values, print_result, track_progress
from keras_ese.cli.options import ChannelOption, JsonFlag, PageOption
from keras_ese.pipelines.outlining import DEFAULT_MODEL

_MODEL_HELP = "A SAM 2.1 model: its name on the Hugging Face Hub, or a local directory."
_FORMAT_HELP = "The label format to read, if the dataset has several, such as voc_boxes or yolo."


def outline(
    data: Annotated[Path, typer.Argument(help="A dataset directory or an annotation file.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory. A second run resumes in it.")
    ],
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = DEFAULT_MODEL,
    format: Annotated[str | None, typer.Option(help=_FORMAT_HELP)] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert box labels to model-labelled outlines with SAM 2.1, for LabelMe and `train`."""
    from keras_ese.pipelines.outlining.runner import outline_boxes

    report = outline_boxes(
        data,
        output_directory,
        model=model,
        format=format,
        page=page,
        channels=channels,
        progress=partial(track_progress, description="Outlining"),
    )
    print_result(report if as_json else drop_empty_values(report), as_json)
    if report["failed"]:
        raise typer.Exit(1)
