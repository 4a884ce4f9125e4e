"""The `keras-ese predict` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import drop_empty_values, load_model, print_result, track_progress
from keras_ese.cli.options import ChannelOption, JsonFlag, MinScoreOption, ModelArgument
from keras_ese.pipelines.prediction import DEFAULT_FORMATS

_FORMAT_HELP = (
    "overlay, csv, coco, labelme, yolo, labels, geojson, geojson-annotations or imagej. Repeat the "
    f"option for several formats. Default: {', '.join(DEFAULT_FORMATS)}."
)
_PIXEL_SIZE_HELP = "The side length of a pixel, in --unit. Default: the calibration of each file."
_PAGE_HELP = "The zero-based page to read from a multi-page image. Default: every page."
_FILENAME_PATTERN_HELP = (
    "A regular expression for file names. Each named group becomes a column of the CSV files, as "
    "in '(?P<plate>.+)_(?P<well>.+)_'."
)
_OVERWRITE_HELP = (
    "Process every input again, replace output files that were edited, and remove the results of "
    "deleted images."
)


def predict(
    model: ModelArgument,
    images: Annotated[
        list[Path], typer.Argument(help="Images, directories, videos or an annotation file.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory. A second run resumes in it.")
    ],
    formats: Annotated[list[str] | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    min_score: MinScoreOption = None,
    pixel_size: Annotated[float | None, typer.Option(help=_PIXEL_SIZE_HELP)] = None,
    unit: Annotated[str, typer.Option(help="The unit of --pixel-size.")] = "um",
    page: Annotated[int | None, typer.Option(help=_PAGE_HELP)] = None,
    channels: ChannelOption = None,
    filename_pattern: Annotated[str | None, typer.Option(help=_FILENAME_PATTERN_HELP)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE_HELP)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Segment images and videos, and write overlays, measurements and annotations."""
    from keras_ese.pipelines.prediction.runner import PredictionJob

    job = PredictionJob(
        inputs=images,
        output_directory=output_directory,
        formats=formats or DEFAULT_FORMATS,
        min_score=min_score,
        pixel_size=pixel_size,
        unit=unit,
        page=page,
        channels=channels,
        filename_pattern=filename_pattern,
        overwrite=overwrite,
        progress=partial(track_progress, description="Predicting"),
    )
    report = job.run(load_model(model), model)
    print_result(report if as_json else drop_empty_values(report), as_json)
    if report["failed"] or report["not_replaced"]:
        raise typer.Exit(1)
