"""Decoding of the formats of Nikon (ND2), Zeiss (CZI) and Leica (LIF) microscopes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from keras_ese.common.extras import import_extra
from keras_ese.errors import ImageError
from keras_ese.imaging.calibration import Calibration, create_calibration
from keras_ese.imaging.reader import IMAGE_AXES, ImageReader, PageHeader, move_channels_last
from keras_ese.imaging.validation import check_pixel_count, check_plane_count, locate_page

_MICROMETERS_PER_METER = 1e6
_LIF_DIMENSION_IDS = {"X": 1, "Y": 2, "Z": 3}

type _Position = dict[str, int]


@dataclass(frozen=True)
class _Series:
    """One acquisition in a file.

    Attributes:
        sizes: The length of each named axis, outermost first.
        calibration: The pixel size, if it is known.
        read_pixels: Reads `(height, width, channels)`, given an index along each stack axis.
    """

    sizes: dict[str, int]
    calibration: Calibration | None
    read_pixels: Callable[[_Position], np.ndarray]

    @property
    def stack_sizes(self) -> dict[str, int]:
        """The lengths of the axes that index pages, such as depth and time."""
        return {axis: size for axis, size in self.sizes.items() if axis not in set(IMAGE_AXES)}


class MicroscopyReader:
    """An `ImageReader` whose pages are counted over all series that have rows and columns."""

    def __init__(self, all_series: list[_Series]) -> None:
        self._all_series = [series for series in all_series if {"Y", "X"} <= series.sizes.keys()]
        self._page_counts = [math.prod(series.stack_sizes.values()) for series in self._all_series]

    def count_pages(self) -> int:
        return sum(self._page_counts)

    def list_axis_sizes(self) -> list[dict[str, int]]:
        """List the length of each named axis of each series, outermost first."""
        return [series.sizes for series in self._all_series]

    def read_header(self, page_index: int) -> PageHeader:
        series = self._all_series[locate_page(page_index, self._page_counts)[0]]
        channel_count = series.sizes.get("C", 1) * series.sizes.get("S", 1)
        return PageHeader(series.sizes["Y"], series.sizes["X"], channel_count, series.calibration)

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        series_index, page_index = locate_page(page_index, self._page_counts)
        series = self._all_series[series_index]
        check_pixel_count(series.sizes["Y"], series.sizes["X"])
        indices = np.unravel_index(page_index, tuple(series.stack_sizes.values()))
        position = dict(zip(series.stack_sizes, map(int, indices), strict=True))
        return series.read_pixels(position), False


@contextmanager
def open_nd2(file: BinaryIO) -> Iterator[ImageReader]:
    """Open a Nikon ND2 file, with the `nd2` extra."""
    with import_extra("nd2", "nd2").ND2File(file) as nd2_file:
        sizes = dict(nd2_file.sizes)
        volume = nd2_file.metadata.channels[0].volume
        width, height = volume.axesCalibration[:2]
        is_calibrated = all(volume.axesCalibrated[:2])
        calibration = create_calibration(width, height, "um") if is_calibrated else None
        series = _Series(sizes, calibration, partial(_read_nd2_page, nd2_file))
        # The library would fill the frames that an aborted acquisition lacks with zeros.
        check_plane_count(nd2_file.attributes.sequenceCount, math.prod(series.stack_sizes.values()))
        yield MicroscopyReader([series])


@contextmanager
def open_czi(file: BinaryIO) -> Iterator[ImageReader]:
    """Open a Zeiss CZI file, with the `czi` extra. The tiles of each scene are stitched."""
    with import_extra("czifile", "czi").CziFile(file) as czi_file:
        header = czi_file.header
        if max(header.directory_position, header.metadata_position) >= file.seek(0, 2):
            raise ImageError("truncated; the file ends before its directory or its metadata.")
        yield MicroscopyReader(
            [
                _Series(
                    dict(scene.sizes),
                    create_calibration(scene.mpp[0], scene.mpp[1], "um") if scene.mpp else None,
                    partial(_read_czi_page, scene),
                )
                for scene in czi_file.scenes.values()
            ]
        )


@contextmanager
def open_lif(file: BinaryIO) -> Iterator[ImageReader]:
    """Open a Leica LIF file, with the `lif` extra. Raw photon streams (FLIM) are not pages."""
    file_size = file.seek(0, 2)
    file.seek(0)
    with import_extra("liffile", "lif").LifFile(file) as lif_file:
        images = [image for image in lif_file.images if not image.is_flim]
        for image in images:
            memory = image.xml_element.find("Memory")
            block = lif_file.memory_blocks.get(memory.get("MemoryBlockID"))
            if block is None or block.offset + block.size > file_size:
                raise ImageError(f"truncated; the file ends before the end of {image.name!r}.")
        yield MicroscopyReader(list(map(_create_lif_series, images)))


def _read_nd2_page(nd2_file: Any, position: _Position) -> np.ndarray:
    sizes = nd2_file.sizes
    frame_index = np.ravel_multi_index(list(position.values()), [sizes[axis] for axis in position])
    frame = nd2_file.read_frame(frame_index)
    if "S" in sizes:  # NIS-Elements stores colors as BGR.
        frame = frame[..., ::-1]
    # The frame is a view of a memory map, which closes with the file.
    return move_channels_last(frame, "".join(axis for axis in sizes if axis not in position)).copy()


def _read_czi_page(scene: Any, position: _Position) -> np.ndarray:
    # A CZI coordinate is absolute, and an axis does not have to start at 0.
    starts = dict(zip(scene.dims, scene.start, strict=True))
    page = scene(**{axis: starts[axis] + index for axis, index in position.items()})
    return move_channels_last(page.asarray(), "".join(page.dims))


def _create_lif_series(image: Any) -> _Series:
    # The rows of a vertical section are along Z, so that axis and Y exchange their names.
    is_vertical = image.frames.frame_dims[:2] == ("Z", "X")
    renaming = {"Z": "Y", "Y": "Z"} if is_vertical else {}
    sizes = {renaming.get(axis, axis): size for axis, size in image.sizes.items()}
    calibration = _read_lif_calibration(image, row_axis="Z" if is_vertical else "Y")
    return _Series(sizes, calibration, partial(_read_lif_page, image, renaming))


def _read_lif_page(image: Any, renaming: dict[str, str], position: _Position) -> np.ndarray:
    frame_axes = "".join(renaming.get(axis, axis) for axis in image.frames.frame_dims)
    if not set(frame_axes) <= set(IMAGE_AXES):
        raise ImageError(f"the series {image.name!r} is a scan of {frame_axes}, not an image.")
    position = {renaming.get(axis, axis): index for axis, index in position.items()}
    if "C" not in image.sizes or "C" in frame_axes:
        return move_channels_last(image.frame(**position), frame_axes)
    frames = [image.frame(**position, C=channel) for channel in range(image.sizes["C"])]
    return move_channels_last(np.stack(frames), "C" + frame_axes)


def _read_lif_calibration(image: Any, row_axis: str) -> Calibration | None:
    """Read the pixel size. A dimension's `Length` spans the centers of its first and last pixel."""
    pixel_sizes = []
    for dimension_id in (_LIF_DIMENSION_IDS["X"], _LIF_DIMENSION_IDS[row_axis]):
        dimension = image.xml_element.find(f"Data//DimensionDescription[@DimID='{dimension_id}']")
        if dimension is None or dimension.get("Unit") != "m":
            return None
        interval_count = max(1, int(dimension.get("NumberOfElements")) - 1)
        length = abs(float(dimension.get("Length"))) * _MICROMETERS_PER_METER
        pixel_sizes.append(length / interval_count)
    return create_calibration(pixel_sizes[0], pixel_sizes[1], "um")
