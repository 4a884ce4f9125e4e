"""The physical size of a pixel, as image files declare it."""

import math
from typing import NamedTuple

_UNIT_BY_ALIAS = {
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"), "um"),
    **dict.fromkeys(("nanometer", "nanometre"), "nm"),
    **dict.fromkeys(("millimeter", "millimetre"), "mm"),
    **dict.fromkeys(("centimeter", "centimetre"), "cm"),
    **dict.fromkeys(("å", "\\u00c5"), "angstrom"),
    **dict.fromkeys(("in", "inche"), "inch"),
}
_NON_PHYSICAL_UNITS = ("", "pixel", "px", "unit", "reference frame")
_MICROMETERS_PER_UNIT = {"nm": 1e-3, "um": 1.0, "mm": 1e3, "cm": 1e4, "inch": 25_400.0, "m": 1e6}
# ImageJ and Bio-Formats copy these defaults of screens and scanners into their own metadata.
_DEFAULT_DPI_VALUES = (1, 72, 96, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200, 2400)


class Calibration(NamedTuple):
    """The width and height of one stored pixel, in `unit`."""

    pixel_width: float
    pixel_height: float
    unit: str


def create_calibration(
    pixel_width: float, pixel_height: float, unit: str, height_unit: str | None = None
) -> Calibration | None:
    """Create a calibration, or return `None` if the values are only a default.

    Args:
        pixel_width: The width of a pixel, in `unit`.
        pixel_height: The height of a pixel, in `height_unit`.
        unit: The name of a unit, in any usual spelling.
        height_unit: The unit of `pixel_height`, if it is not `unit`.
    """
    unit, height_unit = _normalize_unit(unit), _normalize_unit(height_unit or unit)
    if unit in _NON_PHYSICAL_UNITS or not 0 < min(pixel_width, pixel_height) < math.inf:
        return None
    if scale := _MICROMETERS_PER_UNIT.get(unit):
        pixel_height *= _MICROMETERS_PER_UNIT.get(height_unit, scale) / scale
        dpi = _MICROMETERS_PER_UNIT["inch"] / (pixel_width * scale)
        if any(math.isclose(dpi, default, rel_tol=3e-4) for default in _DEFAULT_DPI_VALUES):
            return None
    return Calibration(pixel_width, pixel_height, unit)


def _normalize_unit(unit: str) -> str:
    unit = unit.strip().lower().removesuffix("s")
    return _UNIT_BY_ALIAS.get(unit, unit)
