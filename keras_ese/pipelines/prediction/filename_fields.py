"""Extraction of table columns, such as plate and well, from file names."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from keras_ese.errors import ConfigError
from keras_ese.pipelines.prediction.csv_writer import IMAGE_COLUMNS
from keras_ese.results.measurements import is_measurement_column

logger = logging.getLogger(__name__)

_EXAMPLE_PATTERN = "(?P<plate>[^_]+)_(?P<well>[A-P][0-9]+)"


def parse_filename_fields(pattern: str, paths: Collection[Path]) -> dict[Path, dict[str, str]]:
    """Extract the named groups of a regular expression from each path.

    Args:
        pattern: The expression. It is searched for in the file name, or in the absolute path with
            forward slashes if it contains `/`.
        paths: The absolute paths of the input files.

    Returns:
        For each path, the text of each named group. The text is empty if there is no match.

    Raises:
        ConfigError: If `pattern` is invalid, has no named group, has a group with the name of a
            built-in column, or matches none of `paths`.
    """
    expression = _compile_pattern(pattern)
    matches = {
        path: expression.search(path.as_posix() if "/" in pattern else path.name) for path in paths
    }
    if unmatched_paths := [path for path, match in matches.items() if match is None]:
        if len(unmatched_paths) == len(paths):
            raise ConfigError(
                f"`filename_pattern` matches no input file, such as {unmatched_paths[0]}. "
                f"Received: filename_pattern={pattern!r}."
            )
        logger.warning(
            "%d files, such as %s, do not match `filename_pattern`, so its columns are empty.",
            len(unmatched_paths),
            unmatched_paths[0],
        )
    return {
        path: match.groupdict("") if match else dict.fromkeys(expression.groupindex, "")
        for path, match in matches.items()
    }


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        expression = re.compile(pattern)
    except re.PatternError as error:
        raise ConfigError(
            f"`filename_pattern` is not a valid regular expression: {error}. "
            f"Received: filename_pattern={pattern!r}."
        ) from None
    if not expression.groupindex:
        raise ConfigError(
            f"`filename_pattern` must be a regular expression with a named group for each column, "
            f"such as {_EXAMPLE_PATTERN!r}. Received: filename_pattern={pattern!r}."
        )
    for name in expression.groupindex:
        if name in IMAGE_COLUMNS or is_measurement_column(name):
            raise ConfigError(
                f"The group {name!r} of `filename_pattern` has the name of a built-in column. "
                "Rename the group."
            )
    return expression
