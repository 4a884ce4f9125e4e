"""Translation of a `Filter` to a parameterized SQL condition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from retrieval.filters import Between, Filter, encode_json
from retrieval.image_files import escape_undecodable

_SOURCE_TEMPLATE = "source_id IN (SELECT id FROM sources WHERE {})"
_FIELD_TEMPLATE = "EXISTS (SELECT 1 FROM json_each(shapes.fields) WHERE key = ? AND {})"


class Condition(NamedTuple):
    """A Boolean SQL expression over a row of the `shapes` table, and its bound parameters."""

    sql: str
    parameters: tuple[Any, ...]


def build_condition(where: Filter, unit_expression: str) -> Condition | None:
    """Translate a filter to SQL.

    Args:
        where: The filter.
        unit_expression: The SQL expression for the unit of a row of `sources`.

    Returns:
        The conjunction of the filter's criteria, or None if it has no criteria.

    Raises:
        ConfigError: If a value of the filter is not JSON-serializable.
    """
    clauses = []
    if where.label is not None:
        clauses.append(_build_membership_condition("label", _to_names(where.label)))
    if where.source is not None:
        sql, parameters = _build_membership_condition("name", _to_names(where.source))
        clauses.append(Condition(_SOURCE_TEMPLATE.format(sql), parameters))
    if where.unit is not None:
        sql = f"(SELECT {unit_expression} FROM sources WHERE sources.id = source_id) = ?"
        clauses.append(Condition(sql, (where.unit,)))
    for sql, value in (
        ("score >= ?", where.min_score),
        ("score <= ?", where.max_score),
        ("area >= ?", where.min_area),
        ("area <= ?", where.max_area),
        ("on_border = ?", where.on_border),
    ):
        if value is not None:
            clauses.append(Condition(sql, (float(value),)))
    clauses += [_build_field_condition(name, value) for name, value in where.fields.items()]
    if not clauses:
        return None
    return Condition(
        " AND ".join(clause.sql for clause in clauses),
        tuple(parameter for clause in clauses for parameter in clause.parameters),
    )


def _build_field_condition(name: str, value: Any) -> Condition:
    if isinstance(value, Between):
        # `item` converts NumPy scalars to the Python types that SQLite binds as numbers.
        low, high = np.asarray(value.low).item(), np.asarray(value.high).item()
        return Condition(_FIELD_TEMPLATE.format("atom BETWEEN ? AND ?"), (name, low, high))
    sql, parameters = _build_membership_condition("atom", _to_list(value), "type = 'null'")
    return Condition(_FIELD_TEMPLATE.format(sql), (name, *parameters))


def _build_membership_condition(
    column: str, values: Sequence[Any], null_test: str | None = None
) -> Condition:
    """Test whether `column` is one of `values`. `IN` is never true of NULL, unlike `null_test`."""
    sql = f"{column} IN (SELECT value FROM json_each(?))"
    if any(value is None for value in values):
        sql = f"({sql} OR {null_test or f'{column} IS NULL'})"
    return Condition(sql, (encode_json(values),))


def _to_names(value: Any) -> list[str | None]:
    return [None if item is None else escape_undecodable(str(item)) for item in _to_list(value)]


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | np.ndarray) else [value]
