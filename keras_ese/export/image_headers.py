"""JPEG and PNG header parsing with TensorFlow ops, which do not fail on corrupt input."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"

# A header with more JPEG segments or PNG chunks than this is treated as corrupt.
_MAX_SEGMENTS = 1024

_START_OF_SCAN_MARKER = 0xFFDA
_APP1_MARKER = 0xFFE1
# Baseline, extended and progressive frames, with Huffman or arithmetic coding.
_START_OF_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2, 0xFFC9, 0xFFCA)
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"

_IMAGE_DATA_CHUNK = int.from_bytes(b"IDAT")
_EXIF_CHUNK = int.from_bytes(b"eXIf")
_ANIMATION_CHUNK = int.from_bytes(b"acTL")

_TIFF_ORIENTATION_TAG = 0x0112
_TIFF_LONG_TYPE = 4
_TIFF_ENTRY_BYTES = 12


class ImageHeader(NamedTuple):
    """The properties of an image file that are known before it is decoded.

    Attributes:
        is_readable: Whether the header is complete and describes a supported image.
        size: The stored `(height, width)`, before the orientation is applied.
        orientation: The EXIF orientation, or 0 if the file has none.
        is_grayscale: Whether the image has one color channel.
        bit_depth: The number of bits per sample.
    """

    is_readable: tf.Tensor
    size: tf.Tensor
    orientation: tf.Tensor
    is_grayscale: tf.Tensor
    bit_depth: tf.Tensor


class _ByteReader:
    """Vectorized random access to a file. Offsets beyond the end read the last byte."""

    def __init__(self, data: tf.Tensor) -> None:
        self._bytes = tf.io.decode_raw(data, tf.uint8)
        self.size = tf.size(self._bytes, tf.int64)

    def read_bytes(self, offsets: tf.Tensor, byte_count: int) -> tf.Tensor:
        indices = tf.cast(offsets, tf.int64)[..., None] + np.arange(byte_count)
        return tf.cast(tf.gather(self._bytes, tf.minimum(indices, self.size - 1)), tf.int64)

    def read_uint(
        self, offsets: tf.Tensor, byte_count: int, is_little_endian: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Read an unsigned integer at each offset. The default byte order is big-endian."""
        weights = (256 ** np.arange(byte_count))[::-1]
        if is_little_endian is not None:
            weights = tf.where(is_little_endian, weights[::-1], weights)
        return tf.reduce_sum(self.read_bytes(offsets, byte_count) * weights, axis=-1)

    def matches_bytes(self, offsets: tf.Tensor, expected: bytes) -> tf.Tensor:
        actual = self.read_bytes(offsets, len(expected))
        return tf.reduce_all(tf.equal(actual, list(expected)), axis=-1)

    def find_segment_offsets(
        self, start_offset: int, read_length: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Return the offsets of consecutive segments, until `read_length(offset)` gives 0."""

        def advance_offset(
            offset: tf.Tensor, _: tf.Tensor, offsets: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            length = read_length(offset)
            return offset + length, length, tf.concat([offsets, offset[None]], 0)

        _, _, offsets = tf.while_loop(
            lambda offset, length, _: (length > 0) & (offset < self.size),
            advance_offset,
            (np.int64(start_offset), np.int64(1), tf.zeros([0], tf.int64)),
            (tf.TensorShape([]), tf.TensorShape([]), tf.TensorShape([None])),
            maximum_iterations=_MAX_SEGMENTS,
        )
        return offsets


def parse_jpeg_header(data: tf.Tensor) -> ImageHeader:
    """Parse the header of a JPEG file.

    Args:
        data: Scalar string tensor that starts with `JPEG_MAGIC`.
    """
    reader = _ByteReader(data)

    def read_segment_length(offset: tf.Tensor) -> tf.Tensor:
        marker, length = tf.unstack(reader.read_uint(offset + np.array([0, 2]), 2))
        # Decoders skip stray bytes, padding and the markers that have no length field.
        is_skipped = (
            (marker < 0xFFC0) | (marker == 0xFFFF) | ((marker >= 0xFFD0) & (marker <= 0xFFD9))
        )
        return tf.where(marker != _START_OF_SCAN_MARKER, tf.where(~is_skipped, 2 + length, 1), 0)

    offsets = reader.find_segment_offsets(2, read_segment_length)
    markers = reader.read_uint(offsets, 2)
    is_frame = tf.reduce_any(tf.equal(markers[:, None], _START_OF_FRAME_MARKERS), axis=1)
    frame_offset = _select_min(offsets, is_frame)
    size = reader.read_uint(frame_offset + np.array([5, 7]), 2)
    bit_depth, channel_count = tf.unstack(reader.read_uint(frame_offset + np.array([4, 9]), 1))
    has_scan = tf.reduce_any(markers == _START_OF_SCAN_MARKER)
    is_readable = has_scan & (frame_offset > 0) & (bit_depth == 8)

    def find_app1_payload(prefix: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the offset and length of the data after `prefix`. The length is 0 if absent."""
        is_match = (markers == _APP1_MARKER) & reader.matches_bytes(offsets + 4, prefix)
        offset = _select_min(offsets, is_match)
        length = tf.where(offset > 0, reader.read_uint(offset + 2, 2) - 2 - len(prefix), 0)
        return tf.minimum(offset + 4 + len(prefix), reader.size), tf.maximum(length, 0)

    exif_orientation = _parse_exif_orientation(reader, *find_app1_payload(_EXIF_PREFIX))
    xmp_text = tf.strings.substr(data, *find_app1_payload(_XMP_PREFIX))
    xmp_orientation = _parse_xmp_orientation(xmp_text)
    orientation = tf.where(exif_orientation > 0, exif_orientation, xmp_orientation)
    return ImageHeader(is_readable, size, orientation, channel_count == 1, bit_depth)


def parse_png_header(data: tf.Tensor) -> ImageHeader:
    """Parse the header of a PNG file. An animated PNG is an image stack, and is not readable.

    Args:
        data: Scalar string tensor that starts with `PNG_MAGIC`.
    """
    reader = _ByteReader(data)

    def read_chunk_length(offset: tf.Tensor) -> tf.Tensor:
        length, chunk_type = tf.unstack(reader.read_uint(offset + np.array([0, 4]), 4))
        return tf.where(chunk_type != _IMAGE_DATA_CHUNK, 12 + length, 0)

    offsets = reader.find_segment_offsets(8, read_chunk_length)
    chunk_types = reader.read_uint(offsets + 4, 4)
    is_animated = tf.reduce_any(
        (chunk_types == _ANIMATION_CHUNK) & (reader.read_uint(offsets + 8, 4) > 1)
    )
    exif_offset = _select_min(offsets, chunk_types == _EXIF_CHUNK)
    exif_length = tf.where(exif_offset > 0, reader.read_uint(exif_offset, 4), 0)
    orientation = _parse_exif_orientation(reader, exif_offset + 8, exif_length)
    bit_depth, color_type = tf.unstack(reader.read_bytes(24, 2))
    size = reader.read_uint([20, 16], 4)
    is_readable = tf.reduce_any(chunk_types == _IMAGE_DATA_CHUNK) & ~is_animated
    return ImageHeader(is_readable, size, orientation, color_type % 4 == 0, bit_depth)


def _parse_exif_orientation(reader: _ByteReader, offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Read the orientation from the first IFD of the TIFF structure at `offset`, or return 0."""
    is_little_endian = reader.matches_bytes(offset, b"II")

    def read_uint(offsets: tf.Tensor, byte_count: int) -> tf.Tensor:
        return reader.read_uint(offsets, byte_count, is_little_endian)

    ifd_offset = read_uint(offset + 4, 4)
    max_entry_count = tf.maximum(length - ifd_offset - 2, 0) // _TIFF_ENTRY_BYTES
    entry_count = tf.minimum(read_uint(offset + ifd_offset, 2), max_entry_count)
    entry_offsets = offset + ifd_offset + 2 + _TIFF_ENTRY_BYTES * tf.range(entry_count)
    entry_offset = _select_min(entry_offsets, read_uint(entry_offsets, 2) == _TIFF_ORIENTATION_TAG)
    value_type, short_value = tf.unstack(read_uint(entry_offset + np.array([2, 8]), 2))
    value = tf.where(value_type == _TIFF_LONG_TYPE, read_uint(entry_offset + 8, 4), short_value)
    return tf.where(entry_offset > 0, value, 0)


def _parse_xmp_orientation(text: tf.Tensor) -> tf.Tensor:
    digit = tf.strings.regex_replace(text, r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*', r"\1")
    orientations = np.arange(1, 9)
    return _select_min(orientations, tf.equal(digit, [str(value) for value in orientations]))


def _select_min(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return the minimum of the positive `values` where `mask` is true, or 0 if there are none."""
    minimum = tf.reduce_min(tf.where(mask, values, tf.int64.max))
    return tf.where(tf.reduce_any(mask), minimum, 0)
