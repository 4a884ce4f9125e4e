"""The `keras-ese study` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import format_iou_table, print_result, track_progress
from keras_ese.cli.options import JsonFlag


def study(
    data: Annotated[Path, typer.Argument(help="A dataset directory or an annotation file.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory for the figures.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Compare the shape encodings of the papers on a dataset's annotations, and plot them."""
    from keras_ese.evaluation.codec_study import CodecStudy
    from keras_ese.evaluation.codec_study_plots import save_figures

    codec_study = CodecStudy.from_path(data)
    report = codec_study.compute_report(partial(track_progress, description="Fitting"))
    report["figures"] = [str(path) for path in save_figures(codec_study, report, output_directory)]
    if not as_json:
        report = {
            key: format_iou_table(value) if isinstance(value, dict) else value
            for key, value in report.items()
        }
    print_result(report, as_json)
