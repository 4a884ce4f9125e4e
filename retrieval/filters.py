"""Filters on stored shapes, and the text forms of user-defined fields."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

import numpy as np

from keras_ese.errors import ConfigError

# The highest Unicode code point, as the upper bound of an open-ended string range.
_MAX_CHARACTER = "\U0010ffff"


@dataclass(frozen=True)
class Between:
    """An inclusive range of field values, for `Filter.fields`.

    Attributes:
        low: The lower bound: a number, or a string such as an ISO date.
        high: The upper bound, of the same type.
    """

    low: float | str
    high: float | str


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Criteria that a shape must all satisfy. A criterion that is None is ignored.

    Attributes:
        label: A label, or a list of allowed labels.
        source: A source name, or a list of allowed source names.
        min_score: The inclusive lower bound of `Shape.score`.
        max_score: The inclusive upper bound of `Shape.score`.
        min_area: The inclusive lower bound of `Shape.area`.
        max_area: The inclusive upper bound of `Shape.area`.
        unit: The unit of the source's pixel size. If the index has several units, `min_area` and
            `max_area` require it.
        on_border: True selects the shapes that touch the image border, and False the others.
        fields: For each user-defined field, a value, a list of allowed values, or a `Between`.

    Example:
        ```python
        where = Filter(label="leaf", on_border=False, fields={"day": Between(2, 5)})
        matches = index.search(polygon, where=where)
        ```
    """

    label: str | Sequence[str] | None = None
    source: str | PathLike | Sequence[str | PathLike] | None = None
    min_score: float | None = None
    max_score: float | None = None
    min_area: float | None = None
    max_area: float | None = None
    unit: str | None = None
    on_border: bool | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)


def parse_field(text: str) -> tuple[str, Any]:
    """Parse `name=value` into a field name and value.

    The value becomes a number or a Boolean only if it survives a JSON round trip unchanged, so
    `7` is an integer and `007` is a string.

    Raises:
        ConfigError: If `text` does not have the form `name=value`.
    """
    name, separator, value = (part.strip() for part in text.partition("="))
    if not name or not separator:
        raise ConfigError(f"A field must have the form name=value. Received: {text!r}.")
    with suppress(ValueError):
        parsed = json.loads(value)
        if isinstance(parsed, int | float) and json.dumps(parsed, allow_nan=False) == value:
            return name, parsed
    return name, value


def parse_field_criteria(texts: Sequence[str]) -> dict[str, Any]:
    """Parse field criteria into the `fields` argument of `Filter`.

    Args:
        texts: Strings of the form `name=value` or `name=low..high`, where either bound may be
            omitted. A repeated name matches any of its values.

    Raises:
        ConfigError: If a string is malformed, or if a name has a range and another criterion.
    """
    criteria: dict[str, Any] = {}
    for name, value in map(parse_field, texts):
        low, range_separator, high = str(value).partition("..")
        if name in criteria and (range_separator or isinstance(criteria[name], Between)):
            raise ConfigError(
                f"The field {name!r} takes either values or one range, but received a range and "
                "another criterion. Remove one of them."
            )
        if not range_separator:
            # The serialized form also matches a number that was stored as a string.
            criteria.setdefault(name, []).extend([value, encode_json(value)])
            continue
        try:
            criteria[name] = Between(float(low or "-inf"), float(high or "inf"))
        except ValueError:
            criteria[name] = Between(low, high or _MAX_CHARACTER)
    return criteria


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else fspath(value)


_JSON_ENCODER = json.JSONEncoder(default=_convert_to_builtin, allow_nan=False, ensure_ascii=False)


def encode_json(value: Any) -> str:
    """Serialize field values, which may include NumPy values and paths, as JSON.

    Raises:
        ConfigError: If `value` contains NaN, infinity or an unsupported type.
    """
    try:
        return _JSON_ENCODER.encode(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            "`fields` may contain only strings, finite numbers, Booleans and None. "
            f"Received: {value!r:.80}."
        ) from error
