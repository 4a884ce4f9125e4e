"""Decoding of TIFF files, including stacks, hyperstacks and pyramids.

tifffile names each axis of a series with a letter: Y and X are the rows and columns, C and S are
channels and samples, and Q is unknown.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from keras_ese.errors import ImageError
from keras_ese.imaging.calibration import Calibration, create_calibration
from keras_ese.imaging.ome import OmeDocument
from keras_ese.imaging.orientation import Orientation
from keras_ese.imaging.reader import IMAGE_AXES, ImageReader, PageHeader, move_channels_last
from keras_ese.imaging.tiff_integrity import (
    check_declared_planes,
    check_description,
    check_last_ifd,
)
from keras_ese.imaging.validation import check_pixel_count, check_plane_count, locate_page

_MAX_INFERRED_CHANNELS = 8
_MIN_BINARY_ALPHA_FRACTION = 0.9


@contextmanager
def open_tiff(file: BinaryIO) -> Iterator[ImageReader]:
    """Open a TIFF or BigTIFF file. The pixels of the other files of a set are never read."""
    # Micro-Manager's own indexes span several files. Its OME-XML describes the same planes.
    with tifffile.TiffFile(file, is_mmstack=False, is_ndtiff=False) as tiff:
        path = Path(file.name) if hasattr(file, "name") else None
        ome = OmeDocument(tiff.ome_metadata, path) if tiff.ome_metadata else None
        if ome is not None and ome.is_multi_file():
            yield _OmeSetMemberReader(tiff, ome)
        else:
            yield _SeriesReader(tiff, ome)


class _SeriesReader:
    """An `ImageReader` whose pages are counted over all full-resolution series."""

    def __init__(self, tiff: tifffile.TiffFile, ome: OmeDocument | None) -> None:
        self._tiff, self._ome = tiff, ome
        self._all_series = [series for series in tiff.series if not series.keyframe.is_reduced]
        self._all_series = self._all_series or list(tiff.series)
        self._page_counts = [math.prod(_get_stack_shape(series)) for series in self._all_series]

    def count_pages(self) -> int:
        check_last_ifd(self._tiff)
        check_description(self._tiff)
        check_declared_planes(self._tiff, self._all_series)
        return sum(self._page_counts)

    def read_header(self, page_index: int) -> PageHeader:
        series_index, _ = locate_page(page_index, self._page_counts)
        series = self._all_series[series_index]
        sizes = dict(zip(infer_axes(series), series.shape, strict=True))
        calibration = self._ome.read_calibration(series_index) if self._ome else None
        return _create_header(series.keyframe, sizes, calibration)

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        series_index, page_index = locate_page(page_index, self._page_counts)
        series = self._all_series[series_index]
        check_pixel_count(series.keyframe.imagelength, series.keyframe.imagewidth)
        return _convert_pixels(_read_page(series, page_index), series.keyframe, apply_palette)


class _OmeSetMemberReader:
    """An `ImageReader` for the planes that one file of a multi-file OME-TIFF set stores."""

    def __init__(self, tiff: tifffile.TiffFile, ome: OmeDocument) -> None:
        self._tiff, self._ome = tiff, ome
        self._pages = ome.list_local_pages(len(tiff.pages))
        if not self._pages:
            raise ImageError("the OME-XML describes a set of files that does not include this one.")

    def count_pages(self) -> int:
        check_last_ifd(self._tiff)
        declared_count = 1 + max(max(ifd_indices) for _, ifd_indices in self._pages)
        check_plane_count(len(self._tiff.pages), declared_count)
        return len(self._pages)

    def read_header(self, page_index: int) -> PageHeader:
        image_index, ifd_indices = self._pages[page_index]
        ifd = self._tiff.pages[ifd_indices[0]].aspage()
        sizes = dict(zip(ifd.axes, ifd.shape, strict=True), C=len(ifd_indices))
        return _create_header(ifd, sizes, self._ome.read_calibration(image_index))

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        ifds = [self._tiff.pages[index].aspage() for index in self._pages[page_index][1]]
        check_pixel_count(ifds[0].imagelength, ifds[0].imagewidth)
        pixels = move_channels_last(np.stack([ifd.asarray() for ifd in ifds]), "C" + ifds[0].axes)
        return _convert_pixels(pixels, ifds[0], apply_palette)


def _read_page(series: tifffile.TiffPageSeries, page_index: int) -> np.ndarray:
    """Read one page as `(height, width, channels)`, from only the IFDs that store it."""
    axes, keyframe = infer_axes(series), series.keyframe
    stack_index = iter(np.unravel_index(page_index, _get_stack_shape(series) or [1]))
    selection = tuple(slice(None) if axis in IMAGE_AXES else next(stack_index) for axis in axes)
    # The trailing axes are stored within one IFD, and the outer axes index the IFDs.
    outer_ndim = next(
        (ndim for ndim in range(len(axes)) if math.prod(series.shape[ndim:]) == keyframe.size), 0
    )
    if outer_ndim and axes != "YXC":
        outer_shape, inner_shape = series.shape[:outer_ndim], series.shape[outer_ndim:]
        indices = np.arange(math.prod(outer_shape)).reshape(outer_shape)[selection[:outer_ndim]]
        planes = np.stack([_read_plane(series, int(index)) for index in indices.flat])
        pixels = planes.reshape(indices.shape + inner_shape)[(..., *selection[outer_ndim:])]
    else:
        pixels = series.asarray()[selection]
    return move_channels_last(pixels, "".join(axis for axis in axes if axis in IMAGE_AXES))


def _read_plane(series: tifffile.TiffPageSeries, index: int) -> np.ndarray:
    """Read the data of one IFD. A series that `is_truncated` has one IFD for all of its planes."""
    keyframe = series.keyframe
    if not series.is_truncated or series.dataoffset is None:
        return series.asarray(key=index).reshape(keyframe.shape)
    tiff = keyframe.parent
    tiff.filehandle.seek(series.dataoffset + index * keyframe.nbytes)
    plane = tiff.filehandle.read_array(tiff.byteorder + series.dtype.char, keyframe.size)
    return plane.reshape(keyframe.shape)


def _get_stack_shape(series: tifffile.TiffPageSeries) -> list[int]:
    """Return the lengths of the axes that index pages, such as depth and time."""
    axes = infer_axes(series)
    return [size for size, axis in zip(series.shape, axes, strict=True) if axis not in IMAGE_AXES]


def infer_axes(series: tifffile.TiffPageSeries) -> str:
    """Return the axis letters of a series, with C for an unnamed axis that holds channels."""
    # tifffile stores a channels-last array as many narrow pages.
    if (
        series.axes.endswith("QYX")
        and series.shape[-1] <= _MAX_INFERRED_CHANNELS < series.shape[-3]
    ):
        return series.axes[:-3] + "YXC"
    return series.axes


def _create_header(
    ifd: tifffile.TiffPage, sizes: dict[str, int], calibration: Calibration | None
) -> PageHeader:
    channel_count = sizes.get("C", 1) * sizes.get("S", 1)
    if _is_cmyk(ifd) or _has_color_palette(ifd):
        channel_count = 3
    elif _has_alpha(ifd):
        channel_count -= 1
    height, width = _read_orientation(ifd).transform_size(sizes["Y"], sizes["X"])
    return PageHeader(
        height, width, channel_count, calibration or _read_imagej_calibration(ifd.parent)
    )


def _read_imagej_calibration(tiff: tifffile.TiffFile) -> Calibration | None:
    """Read ImageJ's calibration, whose resolution tags are in pixels per `unit`."""
    metadata = tiff.imagej_metadata or {}
    tags = tiff.pages.first.tags
    x_pixels, x_length = tags.valueof("XResolution", (0, 0))
    y_pixels, y_length = tags.valueof("YResolution", (x_pixels, x_length))
    if "unit" not in metadata or not x_pixels or not y_pixels:
        return None
    width, height = x_length / x_pixels, y_length / y_pixels
    return create_calibration(width, height, str(metadata["unit"]), metadata.get("yunit"))


def _convert_pixels(
    pixels: np.ndarray, ifd: tifffile.TiffPage, apply_palette: bool
) -> tuple[np.ndarray, bool]:
    """Convert to upright values or RGB colors, and return whether the last channel is alpha."""
    pixels = _read_orientation(ifd).transform_pixels(pixels)
    if apply_palette and ifd.colormap is not None and _has_color_palette(ifd):
        palette: np.ndarray = ifd.colormap.T
        if palette.max() > 255:
            palette = palette >> 8
        return palette.astype(np.uint8)[pixels[..., 0]], False
    if _is_cmyk(ifd):
        brightness = np.invert(pixels[..., 3:4]) / np.float32(np.iinfo(pixels.dtype).max)
        return np.rint(np.invert(pixels[..., :3]) * brightness).astype(pixels.dtype), False
    # ImageJ saves an inverting lookup table as min-is-white.
    is_inverted = ifd.photometric == PHOTOMETRIC.MINISWHITE and not is_scientific(ifd.parent)
    if apply_palette and is_inverted and pixels.dtype.kind in "bu":
        pixels = np.invert(pixels)
    return pixels, _has_alpha(ifd)


def is_scientific(tiff: tifffile.TiffFile) -> bool:
    """Test whether the file has a format in which color tables only affect the display."""
    return tiff.is_imagej or tiff.is_ome or tiff.is_lsm or tiff.is_stk


def _has_color_palette(ifd: tifffile.TiffPage) -> bool:
    """Test whether the values are indices of colors, and not intensities with a lookup table."""
    if ifd.photometric != PHOTOMETRIC.PALETTE or ifd.colormap is None or is_scientific(ifd.parent):
        return False
    colormap = ifd.colormap.astype(np.float32)
    ramp = np.linspace(colormap[:, 0], colormap[:, -1], colormap.shape[1], axis=1)
    is_ramp = np.abs(colormap - ramp).max() <= colormap.max() / 100
    return ifd.bitspersample < 8 or (ifd.bitspersample == 8 and not is_ramp)


def _is_cmyk(ifd: tifffile.TiffPage) -> bool:
    is_unsigned = ifd.sampleformat == tifffile.SAMPLEFORMAT.UINT
    return ifd.photometric == PHOTOMETRIC.SEPARATED and is_unsigned


def _has_alpha(ifd: tifffile.TiffPage) -> bool:
    """Test whether the last sample is declared as alpha."""
    if not any(ifd.extrasamples[-1:]):
        return False
    if not ifd.is_shaped or ifd.samplesperpixel != 4 or (ifd.dtype, ifd.axes) == (np.uint8, "YXS"):
        return True
    # tifffile declares the fourth channel of any array as alpha by default, so in its files the
    # values must confirm it: opacity is constant, or nearly always 0 or the maximum.
    check_pixel_count(ifd.imagelength, ifd.imagewidth)
    values = ifd.asarray().take(-1, axis=ifd.axes.index("S"))
    is_opaque = values == (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
    is_binary = is_opaque.any() and np.mean(is_opaque | (values == 0)) >= _MIN_BINARY_ALPHA_FRACTION
    return bool(is_binary or values.min() == values.max())


def _read_orientation(ifd: tifffile.TiffPage) -> Orientation:
    return Orientation.from_exif_tag(ifd.tags.valueof("Orientation", 1))
