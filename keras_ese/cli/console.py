"""Terminal output of the commands: results on stdout, progress on stderr."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from keras_ese.common.disk_space import translate_disk_full_errors

if TYPE_CHECKING:
    from rich.progress import Progress

_STDERR_DESCRIPTOR = 2


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Print a result to stdout, as JSON or as indented lines of keys and values."""
    text = json.dumps(result, indent=2) if as_json else "\n".join(_format_lines(result))
    with translate_disk_full_errors("the standard output"):
        print(text, flush=True)


def drop_empty_values(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return `result` without the values that are `None` or empty. Zeros are kept."""
    return {key: value for key, value in result.items() if value or value == 0}


def _format_lines(result: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    key_width = max((len(str(key)) for key in result), default=0)
    for key, value in result.items():
        if isinstance(value, Mapping):
            yield f"{indent}{key}"
            yield from _format_lines(value, indent + "  ")
        else:
            items = value if isinstance(value, list | tuple) else [value]
            yield f"{indent}{key!s:<{key_width}}  {', '.join(map(_format_value, items))}"


def _format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_iou_table(table: Mapping[str, Mapping[Any, float]], title: str = "") -> dict[str, str]:
    """Format a table of IoUs as aligned rows, for `print_result`.

    Args:
        table: The IoUs by row name, then by column name. A missing cell is left blank.
        title: The key of the header row.
    """
    columns = sorted({column for row in table.values() for column in row}, key=float)
    lines = {title: "".join(f"{column:<7}" for column in columns).rstrip()}
    for name, row in table.items():
        cells = (f"{row[column]:.3f}" if column in row else " " * 5 for column in columns)
        lines[name] = "  ".join(cells)
    return lines


def _create_progress_display() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Yield `items`, and show a progress bar if stderr is a terminal.

    Args:
        items: The items to iterate over.
        description: The text beside the bar.
        total: The number of items. The default is the length, or length hint, of `items`.
    """
    with _create_progress_display() as progress:
        yield from progress.track(items, total, description=description)


@contextmanager
def open_progress_bar(description: str) -> Iterator[Callable[[float, str], None]]:
    """Show a progress bar with the text `description`, if stderr is a terminal.

    Yields:
        A function that updates the bar. It takes the completed fraction and a status message.
    """
    with _create_progress_display() as progress:
        task = progress.add_task(description, total=1)

        def update_progress(fraction: float, message: str) -> None:
            progress.update(task, completed=fraction, description=f"{description}, {message}")

        yield update_progress


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect the stderr file descriptor to the null device.

    TensorFlow's native code writes messages during import that none of its settings disables.
    """
    original_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield
    finally:
        os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
        os.close(original_descriptor)


def load_model(name: str) -> Any:
    """Call `keras_ese.load` with TensorFlow's import messages suppressed."""
    with suppress_stderr():
        import keras_ese

        return keras_ese.load(name)
