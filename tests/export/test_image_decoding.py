"""Header parsing and decoding in the graph, compared with the Pillow-based `read_image`."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_ese as ese
from keras_ese.export.image_decoding import decode_image_file, decode_raw_pixels
from keras_ese.export.image_headers import parse_jpeg_header, parse_png_header
from keras_ese.imaging.decoding import read_image
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.runtimes.signatures import Status

RNG = np.random.default_rng(0)
RGB_PIXELS = cv2.resize(RNG.integers(0, 256, (6, 9, 3), np.uint8), (37, 22))
UINT16_PIXELS = RNG.integers(0, 4096, (22, 37, 4), np.uint16)
CODEC = ese.Codec(np.zeros((8, 2)), np.zeros((1, 8, 2)))
STRING_SPEC = tf.TensorSpec((), tf.string)


def trace_function(function, *specs):
    concrete_function = tf.function(function, autograph=False).get_concrete_function(*specs)
    return lambda *values: [
        output.numpy() for output in concrete_function(*map(tf.constant, values))
    ]


def make_decoder(scaling):
    return trace_function(
        lambda data: decode_image_file(data, ModelInfo(("a",), (1,), CODEC, scaling)), STRING_SPEC
    )


@pytest.fixture(scope="module")
def decode():
    return make_decoder(InputScaling())


def assert_matches_read_image(decode, data, tolerance=0):
    status, pixels = decode(data)
    assert status == Status.OK and pixels.shape == read_image(data).shape
    assert np.abs(pixels - read_image(data)).max() <= tolerance


def make_exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "A maker", 0x0112: orientation, 0x0131: "A program"})
    return tags.tobytes()


def make_png_without_pixels(height, width):
    def make_chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(b"IHDR", header)
        + make_chunk(b"IDAT", b"")
        + make_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"subsampling": 0, "quality": 98}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"icc_profile": bytes(200_000), "comment": b"\xff\xc0\xff\xda"}),
        ("L", "JPEG", {}),
        *((mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        ("P", "PNG", {"transparency": 0}),
        ("P", "PNG", {"bits": 2}),
        ("L", "PNG", {"transparency": 100}),
        ("RGB", "PNG", {"transparency": tuple(RGB_PIXELS[0, 0].tolist())}),
    ],
)
def test_decode_matches_read_image(decode, encode_image, mode, format, options):
    image = Image.fromarray(np.dstack([RGB_PIXELS, RGB_PIXELS[::-1, :, 0]])).convert(mode)
    assert_matches_read_image(decode, encode_image(image, format, **options))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_decode_preserves_16_bit_values(decode, channels):
    data = cv2.imencode(".png", UINT16_PIXELS[..., :channels])[1].tobytes()
    assert_matches_read_image(decode, data)
    assert decode(data)[1].max() > 4000


def test_decode_cmyk_differs_only_by_rounding(decode, encode_image):
    cmyk_image = Image.frombytes(
        "CMYK", (37, 22), np.dstack([RGB_PIXELS, RGB_PIXELS[::-1, :, 0]]).tobytes()
    )
    assert_matches_read_image(decode, encode_image(cmyk_image, "JPEG"), tolerance=1)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_decode_applies_every_exif_orientation(decode, encode_image, format, endian):
    for orientation in range(10):
        data = encode_image(RGB_PIXELS, format, exif=make_exif(orientation, endian))
        assert_matches_read_image(decode, data)
        assert decode(data)[1].shape[:2] == ((37, 22) if 5 <= orientation <= 8 else (22, 37))


def test_decode_applies_xmp_orientation_only_without_exif(decode, encode_image):
    xmp = b'<x:xmpmeta>\n\xff<rdf:Description tiff:Orientation="6"/>\n</x:xmpmeta>'
    for options, shape in (({}, (37, 22, 3)), ({"exif": make_exif(1)}, (22, 37, 3))):
        data = encode_image(RGB_PIXELS, "JPEG", xmp=xmp, **options)
        assert_matches_read_image(decode, data)
        assert decode(data)[1].shape == shape


def test_decode_skips_thumbnail_padding_and_trailer(decode, encode_image):
    thumbnail = encode_image(RGB_PIXELS[:5, :5], "JPEG", exif=make_exif(3))
    data = encode_image(RGB_PIXELS, "JPEG", exif=make_exif(8) + thumbnail)
    assert_matches_read_image(decode, data[:20] + b"\xff\xff\xff" + data[20:] + thumbnail)


def test_decode_invalid_file_returns_error_status(decode, encode_image):
    jpeg, png = encode_image(RGB_PIXELS, "JPEG"), encode_image(RGB_PIXELS)
    animated_png = encode_image(
        RGB_PIXELS, save_all=True, append_images=[Image.fromarray(RGB_PIXELS[::-1])]
    )
    unsupported_files = [encode_image(RGB_PIXELS, format) for format in ("TIFF", "GIF", "BMP")]
    corrupt_files = [b"a", b"\xff\xd8\xff", jpeg[:3] + bytes(5000), jpeg[:200], png[:16], png[:30]]
    assert decode(b"")[0] == Status.EMPTY
    for data in (*corrupt_files, *unsupported_files, animated_png, make_png_without_pixels(0, 5)):
        assert decode(data)[0] == Status.NOT_AN_IMAGE


def test_decode_checks_size_limit_before_decompression(decode, encode_image):
    jpeg = encode_image(RGB_PIXELS, "JPEG")
    size_offset = jpeg.index(b"\xff\xc0") + 5
    oversized_jpeg = (
        jpeg[:size_offset] + struct.pack(">HH", 60_000, 60_000) + jpeg[size_offset + 4 :]
    )
    sizes = [(2049, 2048), (1, 1_000_000), (2**32 - 1, 2**32 - 1)]
    for data in (oversized_jpeg, *(make_png_without_pixels(*size) for size in sizes)):
        assert decode(data)[0] == Status.TOO_LARGE
    assert decode(encode_image(np.zeros((2048, 2048), np.uint8)))[0] == Status.OK

    decode_with_resize = make_decoder(InputScaling(long_side=64))
    assert decode_with_resize(encode_image(np.zeros((2049, 2048), np.uint8)))[0] == Status.OK
    assert decode_with_resize(make_png_without_pixels(8193, 8192))[0] == Status.TOO_LARGE


def test_decode_truncated_body_raises(decode, encode_image):
    for data in (encode_image(RGB_PIXELS, "JPEG"), encode_image(RGB_PIXELS)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decode(data[:-100])


@pytest.mark.parametrize(
    ("format", "parse_header"), [("JPEG", parse_jpeg_header), ("PNG", parse_png_header)]
)
def test_parse_header_never_fails_on_corrupt_input(encode_image, format, parse_header):
    traced_parse = trace_function(parse_header, STRING_SPEC)
    valid_data = encode_image(RGB_PIXELS, format, exif=make_exif(6), xmp=b"<x/>")

    @settings(max_examples=300)
    @given(st.dictionaries(st.integers(3, 250), st.integers(0, 255)), st.integers(3, 800))
    def check_corrupt_header(byte_changes, length):
        data = bytearray(valid_data)
        for offset, value in byte_changes.items():
            data[offset] = value
        is_readable, size, *_ = traced_parse(bytes(data[:length]))
        assert (size >= 0).all() and not (is_readable and length < 33)

    check_corrupt_header()


def test_decode_raw_pixels_returns_values_or_error_status():
    info = ModelInfo(("a",), (1,), CODEC)
    decode = trace_function(
        lambda *row: decode_raw_pixels(*row, info), STRING_SPEC, tf.TensorSpec((3,), tf.int32)
    )
    for pixels in (
        RGB_PIXELS,
        UINT16_PIXELS[..., :1],
        RNG.normal(size=(5, 4, 3)).astype(np.float32),
    ):
        status, values = decode(pixels.tobytes(), pixels.shape)
        assert status == Status.OK and np.array_equal(values, pixels)
    for data, shape, status in [
        (b"", (0, 0, 3), Status.EMPTY),
        (bytes(13), (2, 2, 3), Status.NOT_AN_IMAGE),
        (bytes(8), (2, 2, 2), Status.NOT_AN_IMAGE),
        (bytes(4), (-2, -2, 1), Status.NOT_AN_IMAGE),
        (np.float32("nan").tobytes(), (1, 1, 1), Status.NOT_AN_IMAGE),
        (bytes(2049 * 2048), (2049, 2048, 1), Status.TOO_LARGE),
    ]:
        assert decode(data, shape)[0] == status
