"""Reading of text and JSON annotation files, with errors that name the file."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from keras_ese.errors import DataError

_HEAD_BYTE_COUNT = 2**20
_PARSE_ERRORS = (
    ValueError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    SyntaxError,
    csv.Error,
)
_KEY_PATTERN_BY_FORMAT = {
    b"coco": rb'(?:images|annotations|categories)"\s*:\s*\[',
    b"isat": rb'description"\s*:\s*"ISAT"',
    b"geojson": rb'type"\s*:\s*"Feature(?:Collection)?"',
    b"labelme": rb'(?:shapes|imagePath|imageData)"\s*:',
    b"via": rb'(?:_via_\w+|shape_attributes|file_attributes)"\s*:',
}
# Matches a JSON key that identifies a format, in a group that is named after the format.
_JSON_FORMAT_PATTERN = re.compile(
    b'"(?:%b)'
    % b"|".join(b"(?P<%b>%b)" % (name, pattern) for name, pattern in _KEY_PATTERN_BY_FORMAT.items())
)
_LABEL_STUDIO_PATTERN = re.compile(rb'"type"\s*:\s*"(?:polygon|brush|ellipse|rectangle)labels"')
_BYTE_ORDER_MARKS_AND_WHITESPACE = b"\xef\xbb\xbf\xff\xfe \t\r\n"


def read_head(path: Path) -> bytes:
    """Read the first MiB of a file, for format detection.

    NUL bytes are removed, so that ASCII patterns also match UTF-16 and UTF-32 text.
    """
    with path.open("rb") as file:
        return file.read(_HEAD_BYTE_COUNT).replace(b"\0", b"")


def detect_json_format(path: Path) -> str | None:
    """Detect the annotation format of a JSON file from its keys.

    The file is not parsed, so a corrupt file is still detected, and its reader reports the error.

    Returns:
        `"coco"`, `"labelme"`, `"via"`, `"isat"`, `"geojson"` or `"label_studio"`, or `None` for
        any other content.
    """
    head = read_head(path)
    match = _JSON_FORMAT_PATTERN.search(head)
    is_list = head.lstrip(_BYTE_ORDER_MARKS_AND_WHITESPACE).startswith(b"[")
    if is_list and _LABEL_STUDIO_PATTERN.search(head):
        return "label_studio"
    return match.lastgroup if match and (not is_list or match.lastgroup == "geojson") else None


def read_json(path: Path, schema: Any = Any) -> Any:
    """Parse a JSON file.

    Args:
        path: The file to read.
        schema: The msgspec type to validate the content against and convert it to.

    Raises:
        DataError: If the file is not valid JSON or does not match `schema`.
    """
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    with wrap_parse_errors(path):
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # `json` accepts the NaN literals that it writes, and reports a syntax error's line.
            content = msgspec.json.encode(json.loads(content))
            return msgspec.json.decode(content, type=schema, strict=False)


def read_lines(path: Path) -> list[str]:
    """Read all lines of a text file, without leading and trailing whitespace.

    Raises:
        DataError: If the file is not UTF-8.
    """
    with wrap_parse_errors(path):
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]


@contextmanager
def wrap_parse_errors(location: Path | str) -> Iterator[None]:
    """Convert the exceptions that malformed content causes in the block to `DataError`.

    Args:
        location: The prefix of the message: a file, optionally with a position in it.
    """
    try:
        yield
    except DataError:
        raise
    except UnicodeDecodeError:
        raise DataError(f"{location}: not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise DataError(f"{location}: the content is nested too deeply to parse.") from None
    except KeyError as error:
        raise DataError(f"{location}: the required key {error} is missing.") from None
    except _PARSE_ERRORS as error:
        raise DataError(f"{location}: malformed content: {error}.") from error
