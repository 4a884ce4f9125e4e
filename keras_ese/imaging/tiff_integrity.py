"""Detection of truncated TIFF files, which tifffile reads as far as it can."""

import struct

import tifffile

from keras_ese.errors import ImageError
from keras_ese.imaging.validation import check_plane_count

_DESCRIPTION_TAG_CODE = 270


def check_last_ifd(tiff: tifffile.TiffFile) -> None:
    """Raise `ImageError` if the chain of IFDs, or the data of the last one, exceeds the file."""
    ifd_count, file = len(tiff.pages), tiff.filehandle
    last_ifd = tiff.pages[ifd_count - 1]
    segments = zip(last_ifd.dataoffsets, last_ifd.databytecounts, strict=False)
    # Some writers overstate the byte count of an uncompressed image's last strip.
    data_end = max((offset + byte_count for offset, byte_count in segments), default=0)
    if last_ifd.keyframe is not None and last_ifd.keyframe.is_contiguous:
        data_end = min(data_end, last_ifd.dataoffsets[0] + last_ifd.nbytes)
    _read_tag_entries(tiff, last_ifd.offset)
    next_offset = file.read(tiff.tiff.offsetsize)
    # tifffile also ends the chain at an offset that it cannot follow.
    if data_end > file.size or next_offset != bytes(tiff.tiff.offsetsize):
        raise ImageError(f"truncated; the file ends at byte {file.size:,}, before its last plane.")


def check_description(tiff: tifffile.TiffFile) -> None:
    """Raise `ImageError` if the description, which OME-TIFF stores last, exceeds the file.

    tifffile skips such a tag, so the channels would become pages and the calibration be lost.
    """
    for code, _, length, value in _read_tag_entries(tiff, tiff.pages.first.offset):
        if code == _DESCRIPTION_TAG_CODE and length > len(value):
            (offset,) = struct.unpack(tiff.tiff.offsetformat, value)
            if offset + length > tiff.filehandle.size:
                raise ImageError("truncated; the file ends before the end of its metadata.")


def _read_tag_entries(tiff: tifffile.TiffFile, offset: int) -> list[tuple[int, int, int, bytes]]:
    """Read the code, type, length and value field of each tag, and stop at the next IFD offset."""
    layout, file = tiff.tiff, tiff.filehandle
    file.seek(offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entry_format = layout.tagformat1 + layout.tagformat2[1:]
    return list(struct.iter_unpack(entry_format, file.read(tag_count * layout.tagsize)))


def check_declared_planes(
    tiff: tifffile.TiffFile, all_series: list[tifffile.TiffPageSeries]
) -> None:
    """Compare with the metadata, because tifffile omits missing planes or fills them with zeros."""
    if all_series[0].kind == "ome":
        for series in all_series:
            if series.dataoffset is None:
                check_plane_count(sum(ifd is not None for ifd in series), len(series))
    elif tiff.imagej_metadata and not tiff.is_ome:
        plane_count = sum(series.size // series.keyframe.size for series in all_series)
        check_plane_count(plane_count, tiff.imagej_metadata.get("images", 1))
    for series in all_series:
        if series.is_truncated and series.dataoffset is not None:
            plane_size = series.keyframe.nbytes
            plane_count = (tiff.filehandle.size - series.dataoffset) // plane_size
            check_plane_count(plane_count, series.nbytes // plane_size)
