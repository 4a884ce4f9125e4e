"""The `keras-ese evaluate` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keras_ese.cli.console import load_model, print_result, track_progress
from keras_ese.cli.options import ChannelOption, JsonFlag, ModelArgument, PageOption

_SPLIT_HELP = "The split to evaluate. Default: test if it exists, then val, then the whole dataset."


def evaluate(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="A dataset directory or an annotation file.")],
    split: Annotated[str | None, typer.Option(help=_SPLIT_HELP)] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model on labeled images. A run's own training images are excluded."""
    from keras_ese.pipelines.evaluation import prepare_evaluation

    evaluation = prepare_evaluation(model, data, split=split, page=page, channels=channels)
    progress = partial(track_progress, description="Evaluating", total=len(evaluation.dataset))
    print_result(evaluation.execute(load_model(model), progress), as_json)
