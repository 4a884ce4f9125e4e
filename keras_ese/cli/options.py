"""Arguments and options that several commands have in common."""

from typing import Annotated

import typer

ModelArgument = Annotated[
    str,
    typer.Argument(help="A .keras file, a run directory, a preset, an export or a server's URL."),
]
MinScoreOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="The score threshold. Default: the model's tuned threshold."),
]
PageOption = Annotated[
    int | None, typer.Option(help="The zero-based page to read from a multi-page image.")
]
ChannelOption = Annotated[
    list[int] | None,
    typer.Option("--channel", help="A zero-based channel to read. Repeat the option for several."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
