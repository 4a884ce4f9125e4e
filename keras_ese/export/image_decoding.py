"""Image decoding with TensorFlow ops, which gives the same pixel values as `read_image`."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from keras_ese.export.image_headers import (
    JPEG_MAGIC,
    PNG_MAGIC,
    ImageHeader,
    parse_jpeg_header,
    parse_png_header,
)
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.inference.tiling import MAX_UNTILED_PIXELS
from keras_ese.runtimes.signatures import MAX_FILE_PIXELS, Status

# A status and pixels. Pixels are always float32, so that an export contains the network only once.
type DecodeResult = tuple[tf.Tensor, tf.Tensor]

# The network pads each dimension to at least this size, so the padded size determines the cost.
_MIN_PADDED_SIZE = 32


def decode_image_file(data: tf.Tensor, info: ModelInfo) -> DecodeResult:
    """Decode a JPEG or PNG file and apply its orientation, if its header passes the size limits.

    Args:
        data: Scalar string tensor with the content of the file.
        info: The model's metadata, which determines the size limit.

    Returns:
        A scalar `Status`, and float32 pixels of shape `(height, width, channels)`, with the
        model's stored selection applied. The pixels are valid only if the status is `OK`.
    """

    def decode_if_valid(
        header: ImageHeader, decode: Callable[[tf.Tensor, ImageHeader], tf.Tensor]
    ) -> DecodeResult:
        pixel_count = tf.reduce_prod(tf.cast(header.size, tf.float64))
        is_within_limit = (pixel_count <= MAX_FILE_PIXELS) & _is_within_input_limit(
            header.size, info.scaling, MAX_UNTILED_PIXELS
        )
        status = _compute_status(data, header.is_readable & (pixel_count > 0), is_within_limit)
        pixels = tf.cond(status == Status.OK, lambda: decode(data, header), _make_dummy_pixels)
        return status, pixels

    def starts_with(magic: bytes) -> tf.Tensor:
        return tf.equal(tf.strings.substr(data, 0, len(magic)), magic)

    cases = [
        (starts_with(JPEG_MAGIC), lambda: decode_if_valid(parse_jpeg_header(data), _decode_jpeg)),
        (starts_with(PNG_MAGIC), lambda: decode_if_valid(parse_png_header(data), _decode_png)),
    ]
    status, pixels = tf.case(
        cases, lambda: (_compute_status(data, is_readable=False), _make_dummy_pixels())
    )
    return _select_channels(status, pixels, info.scaling)


def decode_raw_pixels(data: tf.Tensor, shape: tf.Tensor, info: ModelInfo) -> DecodeResult:
    """Decode an uncompressed pixel buffer, whose dtype is inferred from its length.

    Args:
        data: Scalar string tensor of little-endian uint8, uint16 or float32 values.
        shape: int32 tensor with the values `(height, width, channels)`.
        info: The model's metadata, which determines the size limit.

    Returns:
        A scalar `Status`, and float32 pixels of shape `shape`. The pixels are valid only if the
        status is `OK`.
    """
    value_count = tf.reduce_prod(tf.cast(shape, tf.float64))
    item_size = tf.cast(tf.strings.length(data), tf.float64) / value_count
    is_readable = (
        tf.reduce_all(shape > 0)
        & tf.reduce_any(tf.equal(shape[2], _get_valid_channel_counts(info.scaling)))
        & tf.reduce_any(tf.equal(item_size, [1, 2, 4]))
    )
    # The tile size grows with `largest_object`, so a tile may exceed `MAX_UNTILED_PIXELS`.
    max_pixels = max(MAX_UNTILED_PIXELS, (8 * info.largest_object) ** 2)
    is_within_limit = _is_within_input_limit(shape[:2], info.scaling, max_pixels)
    status = _compute_status(data, is_readable, is_within_limit)

    def decode_as(dtype: tf.DType) -> DecodeResult:
        values = tf.io.decode_raw(data, dtype)
        pixels = tf.reshape(tf.cast(values, tf.float32), shape)
        if dtype.is_floating:
            return _compute_status(data, tf.reduce_all(tf.math.is_finite(values))), pixels
        return status, pixels

    cases = [
        ((status == Status.OK) & (item_size == dtype.size), partial(decode_as, dtype))
        for dtype in (tf.uint8, tf.uint16, tf.float32)
    ]
    return tf.case(cases, lambda: (status, _make_dummy_pixels()))


def _get_valid_channel_counts(scaling: InputScaling) -> list[int]:
    return [1, 3] if scaling.converts_channels else [scaling.channels]


def _select_channels(status: tf.Tensor, pixels: tf.Tensor, scaling: InputScaling) -> DecodeResult:
    """Apply `scaling.source_channels` as `resolve_channels` does, and check the channel count."""
    valid_counts = _get_valid_channel_counts(scaling)
    selected = pixels
    if indices := scaling.source_channels:
        valid_counts = [len(indices)]
        has_channels = tf.shape(pixels)[2] > max(indices)
        selected = tf.cond(has_channels, lambda: tf.gather(pixels, indices, axis=2), lambda: pixels)
    is_valid = tf.reduce_any(tf.equal(tf.shape(selected)[2], valid_counts))
    return tf.where((status == Status.OK) & ~is_valid, Status.WRONG_CHANNELS, status), selected


def _compute_status(
    data: tf.Tensor, is_readable: tf.Tensor | bool, is_within_limit: tf.Tensor | bool = True
) -> tf.Tensor:
    unreadable_status = tf.where(tf.strings.length(data) > 0, Status.NOT_AN_IMAGE, Status.EMPTY)
    readable_status = tf.where(is_within_limit, Status.OK, Status.TOO_LARGE)
    return tf.where(is_readable, readable_status, unreadable_status)


def _is_within_input_limit(size: tf.Tensor, scaling: InputScaling, max_pixels: int) -> tf.Tensor:
    """Return whether an image has at most `max_pixels` pixels after resizing and padding."""
    if scaling.long_side:
        return tf.constant(True)
    input_size = tf.maximum(tf.cast(size, tf.float64) * scaling.scale, _MIN_PADDED_SIZE)
    return tf.reduce_prod(input_size) <= max_pixels


def _make_dummy_pixels() -> tf.Tensor:
    return tf.zeros((1, 1, 1))


def _decode_jpeg(data: tf.Tensor, header: ImageHeader) -> tf.Tensor:
    # TensorFlow's default DCT method is faster, but its values differ from Pillow's.
    pixels = tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")
    return _apply_orientation(pixels, header.orientation)


def _decode_png(data: tf.Tensor, header: ImageHeader) -> tf.Tensor:
    def decode_as(dtype: tf.DType) -> tf.Tensor:
        pixels = tf.cond(
            header.is_grayscale,
            lambda: tf.io.decode_png(data, 1, dtype),
            lambda: tf.io.decode_png(data, 3, dtype),
        )
        return _apply_orientation(pixels, header.orientation)

    return tf.cond(
        header.bit_depth == 16, lambda: decode_as(tf.uint16), lambda: decode_as(tf.uint8)
    )


def _apply_orientation(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Transpose and flip `pixels` as the EXIF `orientation` specifies, and cast to float32."""

    def is_one_of(*orientations: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, orientations))

    def transform_pixels() -> tf.Tensor:
        transposed = tf.transpose(pixels, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
        flip_axes = tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0]
        return tf.reverse(transposed, flip_axes)

    return tf.cast(tf.cond(is_one_of(*range(2, 9)), transform_pixels, lambda: pixels), tf.float32)
