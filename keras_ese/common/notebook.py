"""Rich display of results in Jupyter notebooks."""

import base64
import io
from collections.abc import Mapping, Sized
from html import escape
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

# Longer lists and tables are truncated.
_MAX_DISPLAYED_ITEMS = 100


def encode_png(image: Image.Image | np.ndarray) -> bytes:
    """Encode a Pillow image or a uint8 array as PNG, favoring speed over file size."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class Report(dict[str, Any]):
    """A JSON-serializable dictionary that a notebook displays as a table.

    Attributes:
        image: An optional image, displayed below the table.
    """

    image: Image.Image | None = None

    def _repr_html_(self) -> str:
        table = _format_html(self)
        if self.image is None:
            return table
        encoded_png = base64.b64encode(encode_png(self.image)).decode()
        return f'{table}<img alt="" src="data:image/png;base64,{encoded_png}">'


def _format_html(value: Any) -> str:
    """Format a JSON value as HTML, omitting dictionary entries that are empty or `None`."""
    if isinstance(value, Mapping):
        rows = (
            f"<tr><th>{escape(str(key))}</th>"
            f"<td style='text-align: left'>{_format_html(item)}</td></tr>"
            for key, item in islice(value.items(), _MAX_DISPLAYED_ITEMS)
            if item or item == 0
        )
        return f"<table>{''.join(rows)}</table>{_format_truncation_note(value)}"
    if isinstance(value, list | tuple):
        lines = map(_format_html, value[:_MAX_DISPLAYED_ITEMS])
        return "<br>".join(lines) + _format_truncation_note(value)
    return f"{value:.4g}" if isinstance(value, float) else escape(str(value))


def _format_truncation_note(items: Sized) -> str:
    omitted_count = len(items) - _MAX_DISPLAYED_ITEMS
    return f" and {omitted_count:,} more" if omitted_count > 0 else ""
