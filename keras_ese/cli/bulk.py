"""The `keras-ese bulk` command."""

from contextlib import nullcontext
from typing import Annotated

import typer

from keras_ese.cli.console import print_result, suppress_stderr
from keras_ese.cli.options import ChannelOption, JsonFlag, MinScoreOption, ModelArgument, PageOption
from keras_ese.errors import ConfigError


def bulk(
    context: typer.Context,
    model: ModelArgument,
    pattern: Annotated[
        str, typer.Argument(help="A directory, or a glob pattern such as 'plates/**.tif'.")
    ],
    output_directory: Annotated[str, typer.Option("--out", help="A new directory for the shards.")],
    min_score: MinScoreOption = None,
    sensitive_to: Annotated[
        list[str] | None,
        typer.Option(help="The --sensitive-to value of the target index. Repeatable."),
    ] = None,
    page: PageOption = None,
    channels: ChannelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Segment many images with Apache Beam, into shards for `index add`. Takes Beam's options."""
    beam_args = context.args
    with suppress_stderr():
        from keras_ese.bulk import SegmentationJob, validate_beam_args

        # The shell expands an unquoted pattern to several arguments.
        if beam_args and not beam_args[0].startswith("-"):
            raise ConfigError(
                f"Give one pattern, in quotes. Received a second one: {beam_args[0]}."
            )
        validate_beam_args(beam_args)
        job = SegmentationJob(
            model,
            pattern,
            output_directory,
            min_score=min_score,
            sensitive_to=sensitive_to or (),
            page=page,
            channels=channels,
        )
    # A remote runner logs the URL of the job. The log of the local runner is only noise.
    has_explicit_runner = any(argument.startswith("--runner") for argument in beam_args)
    with nullcontext() if has_explicit_runner else suppress_stderr():
        report = job.run(beam_args)
    print_result(report, as_json)
    if report["failed"]:
        raise typer.Exit(1)
