"""CSV files that are assembled from one fragment per image.

Each fragment is a table with its own header row, because images differ in their channel counts.
The cells that are equal in all rows of an image, such as its current path, are set on assembly.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from keras_ese.pipelines.prediction.records import Fragment, ModelRecord
from keras_ese.results.instances import Instances
from keras_ese.results.measurements import MEASUREMENT_COLUMNS
from keras_ese.results.tables import align_table, encode_rows, parse_header, parse_rows

CHANNELS_COLUMN = "segmented_channels"
_IMAGE_FRAGMENT_COLUMNS = (
    "page",
    "count",
    "width",
    "height",
    "pixel_size",
    "unit",
    CHANNELS_COLUMN,
)
# The first columns of `measurements.csv`, and all built-in columns of `images.csv`.
OBJECT_COLUMNS = (*MEASUREMENT_COLUMNS, CHANNELS_COLUMN)
IMAGE_COLUMNS = ("source", *_IMAGE_FRAGMENT_COLUMNS, "model_fingerprint")


def format_channels(channels: Sequence[int] | None) -> str:
    """Format the cell of `CHANNELS_COLUMN`."""
    return " ".join(map(str, channels or ()))


def read_channels_cell(fragment: Fragment) -> str:
    """Return the cell of `CHANNELS_COLUMN` for a result of `encode_image_fragment`."""
    [row] = parse_rows(fragment.content)
    return format_channels(fragment.image.channels) or row.get(CHANNELS_COLUMN, "")


def measure_objects(
    instances: Instances, pixel_size: float | None, unit: str
) -> dict[str, np.ndarray]:
    """Return the columns of `Instances.measure`, and the channels that were segmented."""
    cells = np.full(len(instances), format_channels(instances.channels))
    return instances.measure(None, pixel_size, unit) | {CHANNELS_COLUMN: cells}


def encode_image_fragment(instances: Instances, pixel_size: float | None, unit: str) -> bytes:
    """Encode the row of one image in `images.csv`. `pixel_size` is `None` without a calibration."""
    height, width = instances.image_size
    calibration = (1, "px") if pixel_size is None else (pixel_size, unit)
    row = (instances.page or 0, len(instances), width, height, *calibration)
    return encode_rows([_IMAGE_FRAGMENT_COLUMNS, (*row, format_channels(instances.channels))])


def stream_table(
    columns: Sequence[str],
    iter_fragments: Callable[[], Iterable[Fragment]],
    models: Mapping[int, ModelRecord],
) -> Iterator[bytes]:
    """Yield the chunks of a CSV file that has the columns of all fragments and filename fields.

    Args:
        columns: The first columns, which are written even if there is no fragment.
        iter_fragments: Returns the fragments. It is called twice, so that only one fragment is in
            memory at a time.
        models: The models of the fragments, by key.
    """
    column_names = dict.fromkeys(columns)  # An ordered set.
    field_names: dict[str, None] = {}
    for fragment in iter_fragments():
        column_names |= dict.fromkeys(parse_header(fragment.content))
        field_names |= dict.fromkeys(fragment.image.file.fields)
    header = list(column_names | field_names)
    yield encode_rows([header])
    for image, model, content in iter_fragments():
        constants = {
            **image.file.fields,
            "source": str(image.path),
            "model_fingerprint": models[model].fingerprint or "",
        }
        # Migrated fragments lack these cells.
        if image.channels is not None:
            constants[CHANNELS_COLUMN] = format_channels(image.channels)
        if image.page is not None:
            constants["page"] = str(image.page)
        yield align_table(content, header, constants)
