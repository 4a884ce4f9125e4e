"""CSV encoding of tables, and concatenation of tables that have different columns."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

# Spreadsheet applications evaluate a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# Up to this magnitude, float64 represents every integer.
_MAX_EXACT_INTEGER = 2**53


def encode_table(columns: Mapping[str, np.ndarray], *, has_header: bool = True) -> bytes:
    """Encode arrays of equal length as the columns of a CSV file."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return encode_rows([list(columns), *rows] if has_header else rows)


def encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode CSV rows. NaN becomes an empty cell, and text is escaped for spreadsheets."""
    return _join_cells([_format_cell(value) for value in row] for row in rows)


def parse_header(table: bytes) -> list[str]:
    """Return the column names of an encoded table."""
    return next(csv.reader([table[: table.index(b"\r\n")].decode()]))


def parse_rows(table: bytes) -> Iterator[dict[str, str]]:
    """Yield the cells of each row of an encoded table, by column name."""
    return csv.DictReader(io.StringIO(table.decode(), newline=""))


def align_table(table: bytes, header: Sequence[str], constants: Mapping[str, str]) -> bytes:
    """Encode the rows of `table` with the columns of `header`, without the header row.

    Args:
        table: An encoded table with its own header row. Its cells are copied unchanged.
        header: The output columns. A column that is in neither `table` nor `constants` is empty.
        constants: The value of all rows in some columns of `header`. It replaces that of `table`.
    """
    empty_cells = dict.fromkeys(header, "")
    constant_cells = {name: _format_cell(constants[name]) for name in header if name in constants}
    return _join_cells((empty_cells | row | constant_cells).values() for row in parse_rows(table))


def _join_cells(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        # An integrated intensity often has more than seven digits, and all of them are exact.
        if value.is_integer() and abs(value) < _MAX_EXACT_INTEGER:
            return int(value)
        return "" if math.isnan(value) else f"{value:.7g}"
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
