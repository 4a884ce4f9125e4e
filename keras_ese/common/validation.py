"""Validation of arguments and of stored format versions."""

from collections.abc import Collection
from difflib import get_close_matches

from keras_ese.errors import ConfigError, EseError


def validate_choice(parameter_name: str, value: str, choices: Collection[str]) -> None:
    """Check that a value is one of a fixed set of strings.

    Args:
        parameter_name: The name of the parameter, for the error message.
        value: The received value.
        choices: The valid values.

    Raises:
        ConfigError: If `value` is not in `choices`. The message suggests the closest choice.
    """
    if value not in choices:
        close_matches = get_close_matches(str(value), list(choices), n=1)
        hint = f"Did you mean {close_matches[0]!r}? " if close_matches else ""
        raise ConfigError(
            f"Unknown {parameter_name} {value!r}. {hint}Choose from: {', '.join(choices)}."
        )


def validate_format_version(
    source: object, version: int, supported_version: int, error_type: type[EseError]
) -> None:
    """Check that this release can read a stored file.

    Args:
        source: The path or description of the file, for the error message.
        version: The format version that the file declares.
        supported_version: The latest format version that this release reads.
        error_type: The exception to raise if `version` is greater than `supported_version`.
    """
    if version > supported_version:
        raise error_type(
            f"{source} is in format {version}, from a newer release. This release reads formats "
            f"up to {supported_version}. Upgrade keras-ese."
        )
