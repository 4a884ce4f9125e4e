import io
import re
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import read_image, read_image_size
from keras_ese.imaging.metadata import read_image_metadata

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
RGB_16_BIT = np.random.default_rng(1).integers(0, 65536, (6, 9, 3), np.uint16)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_read_image_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(RGB).save(path, exif=exif)
    with open(path, "rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file.read()))))
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(path.read_bytes()), expected)
    assert read_image_size(path) == expected.shape[:2]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("mode", "expected_mode"), [("L", "L"), ("LA", "L"), ("1", "L"), ("P", "RGB"), ("RGBA", "RGB")]
)
def test_read_image_converts_pillow_modes_to_gray_or_rgb(tmp_path, mode, expected_mode, suffix):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    pixels = read_image(tmp_path / f"a{suffix}")
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, np.atleast_3d(image.convert(expected_mode)))
    assert read_image_metadata(tmp_path / f"a{suffix}").channel_count == pixels.shape[2]


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_read_image_converts_cmyk_to_rgb(tmp_path, suffix):
    Image.new("CMYK", (8, 8), (0, 200, 100, 50)).save(tmp_path / f"a{suffix}")
    assert np.allclose(read_image(tmp_path / f"a{suffix}"), (205, 44, 125), atol=2)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("pixels", [RGB_16_BIT, RGB_16_BIT[..., :1], RGB_16_BIT[..., :1] >> 4])
def test_read_image_16_bit_preserves_values(tmp_path, pixels, suffix):
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels[..., ::-1])
    decoded = read_image(tmp_path / f"a{suffix}")
    assert decoded.dtype == np.uint16 and np.array_equal(decoded, pixels)


def test_read_image_float_tiff_replaces_non_finite_values(tmp_path):
    path, values = tmp_path / "a.tif", np.array([[-3.5, 1e6], [np.nan, np.inf]])
    tifffile.imwrite(path, values)
    assert read_image(path)[..., 0].tolist() == [[-3.5, 1e6], [-3.5, 1e6]]


def test_read_image_big_endian_planar_tiff_preserves_values(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB_16_BIT.transpose(2, 0, 1), byteorder=">", photometric="rgb")
    assert np.array_equal(read_image(path), RGB_16_BIT) and read_image_size(path) == (6, 9)


def test_read_image_stack_requires_valid_page(tmp_path):
    stack = np.arange(5 * 6 * 9, dtype=np.uint16).reshape(5, 6, 9)
    tifffile.imwrite(tmp_path / "contiguous.tif", stack)
    with tifffile.TiffWriter(tmp_path / "appended.tif") as writer:
        for plane in stack:
            writer.write(plane, compression="zlib")
    frames = [Image.fromarray(np.full((6, 9), 50 * page, np.uint8)) for page in range(5)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    for name, expected in [
        ("contiguous.tif", stack[3]),
        ("appended.tif", stack[3]),
        ("a.gif", 150),
    ]:
        for page in (None, 5):
            with pytest.raises(ImageError, match=f"{name}: a stack of 5 pages"):
                read_image(tmp_path / name, page)
        assert (read_image(tmp_path / name, page=3)[..., 0] == expected).all()


def test_read_image_hyperstack_selects_page_and_channels(tmp_path):
    stack = np.random.default_rng(0).integers(0, 4096, (2, 5, 6, 9), np.uint16)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "ZCYX"})
    assert np.array_equal(read_image(path, page=1).transpose(2, 0, 1), stack[1])
    assert np.array_equal(read_image(path, 1, [4])[..., 0], stack[1, 4])
    pixels = read_image(path, 0, [3, 1])
    assert np.array_equal(pixels.transpose(2, 0, 1), [stack[0, 3], stack[0, 1]])


@pytest.mark.parametrize("axis_order", [(0, 1, 2), (1, 2, 0)])
def test_read_image_tiff_without_axis_names_selects_channels(tmp_path, axis_order):
    planes = np.random.default_rng(0).random((5, 20, 30), np.float32)
    tifffile.imwrite(tmp_path / "a.tif", planes.transpose(axis_order))
    assert np.array_equal(read_image(tmp_path / "a.tif", channels=[3])[..., 0], planes[3])
    assert read_image_size(tmp_path / "a.tif") == (20, 30)


def test_read_image_tiff_pyramid_returns_full_resolution(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


def test_read_image_mpo_does_not_require_page(tmp_path):
    image = Image.fromarray(RGB)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image])
    assert read_image(tmp_path / "a.jpg").shape == RGB.shape


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_read_image_truncated_file_error_names_file(tmp_path, suffix, kept_fraction):
    path, pixels = tmp_path / f"cut{suffix}", np.tile(RGB, (9, 9, 1))
    if suffix == ".tif":
        tifffile.imwrite(path, pixels)
    else:
        Image.fromarray(pixels).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(ImageError, match="cut"):
        read_image(path)


def test_read_image_rejects_oversized_header():
    buffer = io.BytesIO()
    Image.new("L", (40, 30)).save(buffer, "PNG")
    data = bytearray(buffer.getvalue())
    # Overwrite the size in the IHDR chunk, then the chunk's checksum.
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageError, match="pixels"):
        read_image(bytes(data))


@pytest.mark.parametrize("shape", [(0, 4), (3, 20, 20), (5,), (2, 4, 4, 3)])
def test_read_image_rejects_invalid_array_shape(shape):
    with pytest.raises(ImageError, match=re.escape(str(shape))):
        read_image(np.zeros(shape))


@pytest.mark.parametrize("bit_depth", [12, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_read_image_jpeg_2000_and_pnm_preserve_values(bit_depth, channel_count):
    pixels = RGB_16_BIT[..., :channel_count] >> (16 - bit_depth)
    header = b"P%d 9 6 %d\n" % (5 if channel_count == 1 else 6, 2**bit_depth - 1)
    for content in (
        header + pixels.astype(">u2").tobytes(),
        imagecodecs.jpeg2k_encode(pixels, reversible=True, bitspersample=bit_depth),
    ):
        decoded = read_image(content)
        assert decoded.dtype == np.uint16 and np.array_equal(decoded, pixels)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_fourth_array_channel_is_alpha_only_in_uint8(dtype):
    pixels = np.dstack([RGB, RGB[..., 0]])
    assert np.array_equal(read_image(pixels), RGB)
    assert np.array_equal(read_image(pixels), RGB)
    assert np.array_equal(read_image(pixels.astype(dtype)), pixels)
