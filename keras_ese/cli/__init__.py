"""The `keras-ese` command line.

Each command imports its implementation inside its function, which keeps start-up and `--help` fast.
"""

import logging
import os
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from keras_ese.cli.bulk import bulk
from keras_ese.cli.check import check
from keras_ese.cli.demo import demo
from keras_ese.cli.evaluate import evaluate
from keras_ese.cli.explore import explore
from keras_ese.cli.export import export
from keras_ese.cli.index import index
from keras_ese.cli.outline import outline
from keras_ese.cli.predict import predict
from keras_ese.cli.serve import serve
from keras_ese.cli.study import study
from keras_ese.cli.train import train
from keras_ese.common.disk_space import translate_disk_full_errors
from keras_ese.errors import EseError


class _Command(TyperCommand):
    """A command that names its `--out` path if a library's error for a full disk names none."""

    def invoke(self, ctx: Any) -> Any:
        paths = [
            ctx.params[parameter.name] for parameter in self.params if "--out" in parameter.opts
        ]
        with translate_disk_full_errors(next(filter(None, paths), "the command's output")):
            return super().invoke(ctx)


app = typer.Typer(
    help="Instance segmentation at the price of detection, and search by shape.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=_Command)(demo)
app.command(cls=_Command)(check)
app.command(cls=_Command)(outline)
app.command(cls=_Command)(train)
app.command(cls=_Command)(evaluate)
app.command(cls=_Command)(predict)
app.command(cls=_Command)(export)
app.command(cls=_Command)(serve)
app.add_typer(index, name="index")
app.command(cls=_Command)(explore)
app.command(
    cls=_Command, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(bulk)
app.command(cls=_Command)(study)


class _StderrHandler(logging.Handler):
    """A log handler that looks up `sys.stderr` per record, because progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


@app.callback()
def configure_logging() -> None:
    """Send the packages' log records to stderr, and silence TensorFlow's native log."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    handler = _StderrHandler()
    for package in ("keras_ese", "retrieval"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def main() -> None:
    """Run the command line. An expected error prints one message and exits with status 1."""
    try:
        app()
    except (EseError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
