"""Vendor formats, on minimal files that are written here and parsed by the real libraries."""

import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import read_image, read_image_size
from keras_ese.imaging.listing import find_images
from keras_ese.imaging.metadata import ImageMetadata, read_image_metadata
from keras_ese.imaging.planes import PlanePosition, locate_plane

# The axes are time, channel, row and column.
STACK = np.random.default_rng(0).integers(0, 4096, (3, 4, 6, 8), np.uint16)


def encode_nd2_value(name, value):
    """Encode one entry in Nikon's "lite variant" format."""
    type_code = {bool: 1, int: 3, float: 6, dict: 11}[type(value)]
    prefix = bytes([type_code, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if not isinstance(value, dict):
        return prefix + struct.pack({bool: "<?", int: "<I", float: "<d"}[type(value)], value)
    body = b"".join(encode_nd2_value(*item) for item in value.items())
    header = struct.pack("<IQ", len(value), len(prefix) + 12 + len(body))
    return prefix + header + body + bytes(8 * len(value))


def encode_nd2(stack, pixel_size=0.25, planned_frame_count=None, component_count=1):
    def encode_chunk(name, data, name_length=4072):
        header = struct.pack("<IIQ", 0x0ABECEDA, name_length, len(data))
        return header + name.ljust(name_length, b"\0") + data

    frame_count, channel_count, height, width = stack.shape
    attributes = {"uiWidth": width, "uiHeight": height, "uiComp": channel_count}
    attributes |= {"uiWidthBytes": 2 * width * channel_count, "uiSequenceCount": frame_count}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 12}
    plane = {"uiCompCount": component_count, "pFluorescentProbe": {"m_uiColor": 0}}
    planes = {f"a{index}": plane for index in range(channel_count // component_count)}
    picture = {"bCalibrated": pixel_size is not None, "dCalibration": pixel_size or 0.0}
    picture["sPicturePlanes"] = {"uiCount": len(planes), "sPlaneNew": planes}
    loop = {"uiCount": planned_frame_count or frame_count}
    loop |= {"dStart": 0.0, "dPeriod": 1.0, "dDuration": 0.0}
    chunks = {
        b"ImageAttributesLV!": encode_nd2_value("SLxImageAttributes", attributes),
        b"ImageMetadataSeqLV|0!": encode_nd2_value("SLxPictureMetadata", picture),
        b"ImageMetadataLV!": encode_nd2_value("SLxExperiment", {"eType": 1, "uLoopPars": loop}),
    }
    for index, frame in enumerate(stack):
        chunks[b"ImageDataSeq|%d!" % index] = bytes(8) + frame.transpose(1, 2, 0).tobytes()
    content = encode_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
    chunk_map = b""
    for name, data in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(content), len(data))
        content += encode_chunk(name, data)
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    return content + encode_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map)


def encode_czi(stack, pixel_size=0.25, first_time_index=5):
    def encode_segment(name, data):
        return struct.pack("<16sqq", name, len(data), len(data)) + data

    header_size, body, entries = 32 + 512, b"", []
    for time, channel in np.ndindex(stack.shape[:2]):
        plane = stack[time, channel]
        entry = struct.pack("<2siqii6xi", b"DV", 1, header_size + len(body), 0, 0, 4)
        starts, sizes = (0, 0, channel, first_time_index + time), (*plane.shape[::-1], 1, 1)
        for axis, start, size in zip("XYCT", starts, sizes, strict=True):
            entry += struct.pack("<4siifi", axis.encode(), start, size, 0, size)
        entries.append(entry)
        header = (struct.pack("<iiq", 0, 0, plane.nbytes) + entry).ljust(256, b"\0")
        body += encode_segment(b"ZISRAWSUBBLOCK", header + plane.tobytes())
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{(pixel_size or 0) * 1e-6}</Value></Distance>'
        for axis in "XY"
    )
    scaling = f"<Scaling><Items>{distances}</Items></Scaling>"
    xml = f"<ImageDocument><Metadata>{scaling}</Metadata></ImageDocument>".encode()
    metadata_offset = header_size + len(body)
    body += encode_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header = struct.pack("<ii44xqq444x", 1, 0, header_size + len(body), metadata_offset)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    body += encode_segment(b"ZISRAWDIRECTORY", directory)
    return encode_segment(b"ZISRAWFILE", header) + body


def encode_lif(stack, pixel_size=0.25, additional_series=(), row_dimension_id=2):
    elements, blocks = "", b""
    for index, (pixels, size) in enumerate([(stack, pixel_size), *additional_series]):
        channels = "".join(
            '<ChannelDescription DataType="0" ChannelTag="0" Resolution="12" Min="0" Max="4095" '
            'NameOfMeasuredQuantity="" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
            f'BytesInc="{channel * pixels.strides[1]}"/>'
            for channel in range(pixels.shape[1])
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{dimension_id}" NumberOfElements="{pixels.shape[axis]}" '
            f'Origin="0" Length="{(pixels.shape[axis] - 1) * (size or 1) * 1e-6}" BitInc="0" '
            f'Unit="{"m" if size else ""}" BytesInc="{pixels.strides[axis]}"/>'
            for dimension_id, axis in [(1, 3), (row_dimension_id, 2), (4, 0)]
        )
        elements += (
            f'<Element Name="Series{index}"><Data><Image><ImageDescription><Channels>{channels}'
            f"</Channels><Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{pixels.nbytes}" MemoryBlockID="Block{index}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 26, 0x2A, pixels.nbytes, 0x2A, 6)
        blocks += f"Block{index}".encode("utf-16-le") + pixels.tobytes()
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="Project">'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
    return header + xml.encode("utf-16-le") + blocks


ENCODERS = {"nd2": encode_nd2, "czi": encode_czi, "lif": encode_lif}


@pytest.mark.parametrize("stack", [STACK, STACK[:1], STACK[:, :1].copy(), STACK[:1, :1].copy()])
@pytest.mark.parametrize("suffix", ENCODERS)
def test_microscopy_file_gives_stored_pages_and_calibration(tmp_path, suffix, stack):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(ENCODERS[suffix](stack))
    assert find_images(tmp_path) == [path] and read_image_size(path) == (6, 8)
    assert read_image_metadata(path) == ImageMetadata(*stack.shape[:2], pytest.approx(0.25), "um")
    for page, expected in enumerate(stack):
        assert np.array_equal(read_image(path, page), expected.transpose(1, 2, 0))
    assert np.array_equal(read_image(path.read_bytes(), 0, [0])[..., 0], stack[0, 0])


@pytest.mark.parametrize("suffix", ENCODERS)
def test_uncalibrated_microscopy_file_has_no_pixel_size(suffix):
    assert read_image_metadata(ENCODERS[suffix](STACK, None)) == ImageMetadata(3, 4)


@pytest.mark.parametrize("kept_fraction", [0.3, 0.8, 0.99])
@pytest.mark.parametrize("suffix", ENCODERS)
def test_truncated_microscopy_file_is_rejected(tmp_path, suffix, kept_fraction):
    content = ENCODERS[suffix](STACK)
    (tmp_path / "cut").write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ImageError, match="cut: "):
        read_image(tmp_path / "cut", 0)


def test_aborted_nd2_acquisition_is_rejected():
    with pytest.raises(ImageError, match="only 3 of the 5"):
        read_image(encode_nd2(STACK, planned_frame_count=5), 4)


def test_color_nd2_is_converted_from_bgr():
    content = encode_nd2(STACK[:, :3], component_count=3)
    assert np.array_equal(read_image(content, 1), STACK[1, 2::-1].transpose(1, 2, 0))


def test_lif_vertical_section_has_depth_as_rows():
    content = encode_lif(STACK, row_dimension_id=3)
    assert read_image_metadata(content) == ImageMetadata(3, 4, pytest.approx(0.25), "um")
    assert np.array_equal(read_image(content, 2), STACK[2].transpose(1, 2, 0))


def test_lif_series_have_their_own_channels_and_calibration():
    overview = STACK[:1, :2].copy()
    content = encode_lif(STACK, additional_series=[(overview, 2.0)])
    assert read_image_metadata(content, 3) == ImageMetadata(4, 2, pytest.approx(2.0), "um")
    assert np.array_equal(read_image(content, 3), overview[0].transpose(1, 2, 0))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_heic_is_rotated_once(tmp_path, mode):
    pixels = np.zeros((64, 90, 3), np.uint8)
    pixels[:32, :32] = (200, 100, 50)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "a.HEIC"
    heif_file = pillow_heif.from_pillow(Image.fromarray(pixels).convert(mode))
    heif_file.save(path, quality=-1, chroma=444, exif=exif.tobytes())
    assert find_images(tmp_path) == [path] and read_image_size(path) == (90, 64)
    assert np.allclose(read_image(path), np.rot90(pixels, -1), atol=3)


@pytest.mark.parametrize(
    ("extra", "module", "content"),
    [
        ("heic", "pillow_heif", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"),
        ("nd2", "nd2", encode_nd2(STACK)),
        ("czi", "czifile", encode_czi(STACK)),
        ("lif", "liffile", encode_lif(STACK)),
    ],
    ids=["heic", "nd2", "czi", "lif"],
)
def test_missing_extra_error_names_file_and_extra(tmp_path, monkeypatch, extra, module, content):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "scan").write_bytes(content)
    with pytest.raises(ImageError, match=rf'scan: .*pip install "\.\[{extra}\]"'):
        read_image(tmp_path / "scan")


@pytest.mark.parametrize("encode", [encode_nd2, encode_czi, encode_lif])
def test_locate_plane_returns_channel_and_time_point(tmp_path, encode):
    (tmp_path / "stack").write_bytes(encode(STACK))
    assert locate_plane(tmp_path / "stack", 2, [1]) == PlanePosition(1, 0, 2, None)
