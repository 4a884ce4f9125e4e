"""The command `index add`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import load_model, print_result, track_progress
from keras_ese.cli.index.options import IndexArgument, PixelSizeOption
from keras_ese.cli.options import ChannelOption, JsonFlag, MinScoreOption, PageOption

_INPUTS_HELP = (
    "Labelled data, or an output directory of `predict` or `bulk`. "
    "With --model or --silhouettes, images."
)
_SENSITIVITY_HELP = "For a new index: size, rotation or mirroring. Repeatable."
_UNIT_HELP = "The unit of --pixel-size, such as um. Default: that of the calibrated sources."
_OVERWRITE_HELP = "Replace stored shapes even if they are unchanged or from another model."
_DESCRIPTOR_HELP = "For a new index: invariant (the default), or coefficients, of --model."


def add_shapes(
    path: IndexArgument,
    inputs: Annotated[list[Path], typer.Argument(help=_INPUTS_HELP, exists=True)],
    model: Annotated[str | None, typer.Option(help="The model that detects the objects.")] = None,
    silhouettes: Annotated[
        bool, typer.Option("--silhouettes", help="Each image is one shape on a plain background.")
    ] = False,
    split: Annotated[str | None, typer.Option(help="The split to read. Default: train.")] = None,
    min_score: MinScoreOption = None,
    descriptor: Annotated[str | None, typer.Option(help=_DESCRIPTOR_HELP)] = None,
    sensitive_to: Annotated[list[str] | None, typer.Option(help=_SENSITIVITY_HELP)] = None,
    pixel_size: PixelSizeOption = None,
    unit: Annotated[str | None, typer.Option(help=_UNIT_HELP)] = None,
    field: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, for filters.")] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE_HELP)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add shapes to an index, which is created if needed. Unchanged sources are skipped."""
    from keras_ese.pipelines.indexing import add_to_index
    from retrieval.filters import parse_field

    result = add_to_index(
        path,
        inputs,
        model=model,
        silhouettes=silhouettes,
        split=split,
        min_score=min_score,
        descriptor=descriptor,
        sensitive_to=sensitive_to,
        pixel_size=pixel_size,
        unit=unit,
        fields=dict(map(parse_field, field or ())),
        page=page,
        channels=channels,
        overwrite=overwrite,
        progress=lambda files: track_progress(files, "Adding"),
        load_model=load_model,
    )
    has_failures = bool(result["failed"])
    if not (as_json or has_failures):
        del result["failed"]
    print_result(result, as_json)
    if has_failures:
        raise typer.Exit(1)
