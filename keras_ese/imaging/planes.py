"""The location of a page in its file, in the terms of viewers such as ImageJ and QuPath."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.imaging.microscopy import MicroscopyReader
from keras_ese.imaging.opening import open_image, wrap_decode_errors
from keras_ese.imaging.orientation import Orientation
from keras_ese.imaging.tiff import infer_axes, is_scientific
from keras_ese.imaging.validation import locate_page


class PlanePosition(NamedTuple):
    """The zero-based coordinates of one plane of a stack.

    Attributes:
        channel: The channel.
        z: The depth.
        t: The time point.
        stack_index: The index among the planes that ImageJ opens. It is `None` for a hyperstack,
            in which ImageJ would take it for the depth.
    """

    channel: int
    z: int
    t: int
    stack_index: int | None


class _Series(NamedTuple):
    """The planes of one series.

    Attributes:
        axes: The `tifffile` letter of each axis that indexes planes, outermost first.
        shape: The length of each axis.
        first_plane_index: The index of the first plane in a file that viewers open as one flat
            stack, or `None` if they recognize its axes.
    """

    axes: str
    shape: tuple[int, ...]
    first_plane_index: int | None

    @property
    def page_shape(self) -> list[int]:
        """`shape` with one channel, because a page has all channels."""
        sizes = zip(self.axes, self.shape, strict=True)
        return [1 if axis == "C" else size for axis, size in sizes]


def read_orientation(path: Path) -> Orientation:
    """Read the orientation tag of an image file, which ImageJ and QuPath do not apply."""
    with wrap_decode_errors(path):
        try:
            with tifffile.TiffFile(path) as tiff:
                return Orientation.from_exif_tag(tiff.pages.first.tags.valueof("Orientation", 1))
        except tifffile.TiffFileError:
            pass
        try:
            with Image.open(path) as image:
                # If a PNG has no EXIF chunk before its pixel data, `getexif` decodes the image.
                exif = image.getexif() if "exif" in image.info else Image.Exif()
                return Orientation.from_exif_tag(exif.get(ExifTags.Base.Orientation, 1))
        except UnidentifiedImageError:
            return Orientation()


def convert_to_stored_coordinates(
    points: np.ndarray, image_size: tuple[int, int], orientation: Orientation
) -> np.ndarray:
    """Convert `(..., 2)` points from an upright image of `image_size` to its stored pixels."""
    is_flipped = [orientation.flip_x, orientation.flip_y]
    points = np.where(is_flipped, np.array(image_size[::-1], points.dtype) - points, points)
    return points[..., ::-1] if orientation.transpose else points


def locate_plane(
    path: Path, page: int | None, channels: Sequence[int] | None
) -> PlanePosition | None:
    """Locate the first selected channel of a page, as `read_image` takes these arguments.

    Returns:
        The position within the page's series, or `None` if no plane of a stack is selected.

    Raises:
        ImageError: If the header cannot be read.
    """
    if page is None and channels is None:
        return None
    channel = channels[0] if channels else 0
    if page is None and read_image_metadata(path).channel_count == 1:
        page, channel = channel, 0  # The pages of a grayscale stack are its channels.
    with wrap_decode_errors(path):
        all_series = _list_series(path)
    series_index, page = locate_page(page or 0, [math.prod(item.page_shape) for item in all_series])
    series = all_series[series_index]
    if len(all_series) == 1 and math.prod(series.shape) == 1:
        return None
    indices = list(map(int, np.unravel_index(page, series.page_shape)))
    if (channel_axis := series.axes.find("C")) >= 0:
        # The selected channel can also be a color sample, which is not a plane.
        indices[channel_axis] = min(channel, series.shape[channel_axis] - 1)
    if series.first_plane_index is not None:
        # Bio-Formats, which QuPath uses, presents the planes of a flat stack as time points.
        plane_index = series.first_plane_index + int(np.ravel_multi_index(indices, series.shape))
        return PlanePosition(0, 0, plane_index, plane_index)
    # Viewers open each index of any other axis, such as a stage position, as a separate image.
    position = dict(zip(series.axes, indices, strict=True))
    channel, z, t = (position.get(axis, 0) for axis in "CZT")
    sizes = dict(zip(series.axes, series.shape, strict=True))
    is_hyperstack = sum(sizes.get(axis, 1) > 1 for axis in "CZT") > 1
    return PlanePosition(channel, z, t, None if is_hyperstack else channel + z + t)


def _list_series(path: Path) -> list[_Series]:
    """List the series of a file, in the order of their pages."""
    with open_image(path) as reader:
        if isinstance(reader, MicroscopyReader):
            return [_create_series(sizes.items(), None) for sizes in reader.list_axis_sizes()]
        page_count = reader.count_pages()
    flat_stack = [_Series("I", (page_count,), 0)]
    try:
        tiff = tifffile.TiffFile(path, is_mmstack=False, is_ndtiff=False)
    except tifffile.TiffFileError:
        return flat_stack
    all_series = []
    with tiff:
        for series in [item for item in tiff.series if not item.keyframe.is_reduced] or tiff.series:
            axes = infer_axes(series).replace("I", "Z")  # ImageJ's planes are slices by default.
            if axes.endswith("YXC"):  # The channels are not stored as planes.
                axes = axes.replace("C", "S")
            offset = None if is_scientific(tiff) else series.keyframe.index
            all_series.append(_create_series(zip(axes, series.shape, strict=True), offset))
    # A member of a multi-file OME-TIFF set stores only some planes of the series that it describes.
    is_complete = sum(math.prod(series.page_shape) for series in all_series) == page_count
    return all_series if is_complete else flat_stack


def _create_series(sizes: Iterable[tuple[str, int]], first_plane_index: int | None) -> _Series:
    plane_sizes = [(axis, size) for axis, size in sizes if axis not in ("Y", "X", "S")]
    axes, shape = zip(*plane_sizes or [("Z", 1)], strict=True)
    letters = "".join(axis if axis in ("C", "Z", "T") else "Q" for axis in axes)
    return _Series(letters, shape, first_plane_index)
