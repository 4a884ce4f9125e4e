"""The units of pixel sizes. Sizes in different units are never compared."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_ese.errors import ConfigError, ImageError
from keras_ese.imaging.decoding import ImageSource
from keras_ese.results.source_image import NonSquarePixelsError, read_calibration
from retrieval.filters import Filter
from retrieval.records import PIXEL_UNIT, UNNAMED_UNIT


class Scale(NamedTuple):
    """The side length of one pixel, and its unit."""

    pixel_size: float = 1.0
    unit: str = PIXEL_UNIT


def read_scale(image: ImageSource | None, page: int | None) -> Scale | None:
    """Return the calibration that an image file declares, or None if it has none."""
    try:
        pixel_size, unit = read_calibration(image, page)
    except ImageError:
        return None
    return None if pixel_size is None else Scale(pixel_size, unit)


def validate_square_pixels(image: ImageSource | None, page: int | None) -> None:
    """Raise `ImageError` if an image file declares pixels that are not square."""
    try:
        read_calibration(image, page)
    except NonSquarePixelsError:
        raise
    except ImageError:
        return  # Shapes can be indexed without a readable image.


def validate_scale(pixel_size: float | None, unit: str | None = None) -> None:
    """Raise `ConfigError` if `pixel_size` is out of range, or `unit` is given without it."""
    if pixel_size is None:
        if unit not in (None, PIXEL_UNIT):
            raise ConfigError(f"`unit` requires `pixel_size`. Received: unit={unit!r}.")
    elif not 1e-30 < pixel_size < 1e30:
        raise ConfigError(
            f"`pixel_size` must be positive and finite. Received: pixel_size={pixel_size}."
        )


def resolve_scale(
    pixel_size: float | None, unit: str | None, stored_units: Sequence[str]
) -> Scale | None:
    """Combine the `pixel_size` and `unit` arguments, or return None if both are None.

    Args:
        pixel_size: The side length of one pixel.
        unit: Its unit. The default is the unit that the calibrated sources of the index share.
        stored_units: The units of the index.

    Raises:
        ConfigError: If an argument is invalid, or if the default unit is ambiguous.
    """
    validate_scale(pixel_size, unit)
    if pixel_size is None:
        return Scale() if unit else None
    physical_units = [name for name in stored_units if name != PIXEL_UNIT]
    if not unit and len(physical_units) > 1:
        raise ConfigError(
            f"The index has the units {', '.join(physical_units)}, so pixel_size={pixel_size} "
            "is ambiguous. Pass `unit` (--unit)."
        )
    default_unit = PIXEL_UNIT if pixel_size == 1 else UNNAMED_UNIT
    return Scale(float(pixel_size), unit or next(iter(physical_units), default_unit))


def validate_comparable(where: Filter, stored_units: Sequence[str], compares_sizes: bool) -> None:
    """Check that an operation compares no sizes in different units.

    Args:
        where: The filter of the operation.
        stored_units: The units of the index.
        compares_sizes: Whether it compares the sizes of the shapes that pass `where`.

    Raises:
        ConfigError: If it compares sizes or bounds areas, and `where` admits several units.
    """
    has_area_bound = where.min_area is not None or where.max_area is not None
    if (compares_sizes or has_area_bound) and where.unit is None and len(stored_units) > 1:
        raise ConfigError(
            f"The index has sizes in the units {', '.join(stored_units)}, which cannot be "
            "compared. Select one with the filter `unit` (--unit), or add the sources again with "
            "pixel sizes in one unit."
        )


def restrict_to_unit(where: Filter, query_unit: str, stored_units: Sequence[str]) -> Filter:
    """Restrict a search that is sensitive to size to the shapes in the unit of its query.

    Raises:
        ConfigError: If the index, or its part that `where` selects, has only other units.
    """
    units = [where.unit] if where.unit else stored_units
    if units and query_unit not in units:
        raise ConfigError(
            f"The index is sensitive to size, and the query is measured in {query_unit!r}, not in "
            f"{' or '.join(map(repr, units))}. Pass its `pixel_size` (--pixel-size) and `unit`."
        )
    return replace(where, unit=query_unit) if len(stored_units) > 1 else where
