import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import read_image
from keras_ese.imaging.metadata import ImageMetadata, read_image_metadata

# The axes are time, channel, row and column.
STACK = np.random.default_rng(0).integers(0, 256, (5, 2, 16, 24), np.uint8)
RAMP = np.arange(256, dtype=np.uint16) * 257
BLUE_LUT = np.stack([0 * RAMP, 0 * RAMP, RAMP])
RANDOM_LUT = np.random.default_rng(1).integers(0, 65536, (3, 256), np.uint16)
STACK_OPTIONS = {
    "imagej": {"imagej": True, "metadata": {"axes": "TCYX"}},
    "imagej_one_ifd": {"imagej": True, "truncate": True, "metadata": {"axes": "TCYX"}},
    "ome": {"ome": True, "metadata": {"axes": "TCYX"}},
    "ome_zlib": {"ome": True, "compression": "zlib", "metadata": {"axes": "TCYX"}},
    "shaped": {"metadata": {"axes": "TCYX"}},
    "shaped_one_ifd": {"truncate": True, "byteorder": ">", "metadata": {"axes": "TCYX"}},
}


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "colormap": BLUE_LUT},
        {"imagej": True, "colormap": RANDOM_LUT},
        {"description": "ImageJ=1.54f\n", "metadata": None, "photometric": "miniswhite"},
        {"colormap": BLUE_LUT},
        {"colormap": np.stack([RAMP[::-1]] * 3)},
    ],
)
def test_lookup_table_does_not_change_values(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 0], **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), STACK[0, 0, ..., None])
    assert read_image_metadata(tmp_path / "a.tif").channel_count == 1


def test_palette_tagged_composite_gives_each_channel(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, colormap=BLUE_LUT, **STACK_OPTIONS["imagej"])
    assert np.array_equal(read_image(tmp_path / "a.tif", 3, [1])[..., 0], STACK[3, 1])


@pytest.mark.parametrize("split_axis", ["C", "T"])
def test_multi_file_ome_member_gives_its_own_planes(tmp_path, split_axis):
    positions = list(np.ndindex(2, 2))
    file_indices = [channel if split_axis == "C" else time for time, channel in positions]
    references = "".join(
        f'<TiffData FirstT="{time}" FirstC="{channel}" IFD="{file_indices[:index].count(file)}">'
        f'<UUID FileName="{file}.ome.tif">urn:uuid:{file}</UUID></TiffData>'
        for index, ((time, channel), file) in enumerate(zip(positions, file_indices, strict=True))
    )
    for file in range(2):
        xml = (
            '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{file}">'
            '<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="24" SizeY="16" SizeC="2" '
            f'SizeZ="1" SizeT="2" PhysicalSizeX="0.5">{references}</Pixels></Image></OME>'
        )
        planes = STACK[:2, file] if split_axis == "C" else STACK[file]
        tifffile.imwrite(tmp_path / f"{file}.ome.tif", planes, description=xml, metadata=None)
    expected = STACK[1, 1:] if split_axis == "C" else STACK[1]
    path = tmp_path / "1.ome.tif"
    for source in (path, path.read_bytes(), path.copy(tmp_path / "renamed.tif")):
        assert np.array_equal(read_image(source, 1), expected.transpose(1, 2, 0))
        metadata = read_image_metadata(source)
        assert metadata == ImageMetadata(2 // len(expected), len(expected), 0.5, "um")


@pytest.mark.parametrize("options", STACK_OPTIONS.values(), ids=STACK_OPTIONS)
def test_one_page_does_not_allocate_whole_stack(tmp_path, options):
    stack = np.random.default_rng(0).integers(0, 4, (30, 2, 128, 256), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, **options)
    read_image(tmp_path / "a.tif", 0)
    tracemalloc.start()
    try:
        pixels = read_image(tmp_path / "a.tif", 17)
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(pixels, stack[17].transpose(1, 2, 0))
    assert peak_size < 6 * stack[17].nbytes


@pytest.mark.parametrize(
    "options", [*STACK_OPTIONS.values(), {"metadata": None}, {"compression": "zlib"}]
)
def test_truncated_stack_is_rejected(tmp_path, options):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, STACK, **options)
    content = path.read_bytes()
    for size in np.linspace(100, len(content) - 40, 25, dtype=int):
        path.write_bytes(content[:size])
        with pytest.raises(ImageError, match=r"cut\.tif"):
            read_image(path, page=0)


@pytest.mark.parametrize("axis_order", [(0, 1, 2), (1, 2, 0)])
def test_fourth_channel_of_tifffile_array_is_not_alpha(tmp_path, axis_order):
    planes = STACK[:4, 0].astype(np.uint16)
    # These are the tags that tifffile writes by default.
    tifffile.imwrite(tmp_path / "a.tif", planes.transpose(axis_order), photometric="rgb")
    assert np.array_equal(read_image(tmp_path / "a.tif"), planes.transpose(1, 2, 0))
    planes[3] = 65535
    tifffile.imwrite(tmp_path / "a.tif", planes.transpose(axis_order), photometric="rgb")
    assert np.array_equal(read_image(tmp_path / "a.tif"), planes[:3].transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("resolution", "metadata", "expected"),
    [
        ((4, 4), {"unit": "micron"}, (0.25, "um")),
        ((4, 4), {"unit": "\\u00B5m"}, (0.25, "um")),
        ((1, 1), {"unit": "microns"}, (1.0, "um")),
        ((0.5, 0.5), {"unit": "nm"}, (2.0, "nm")),
        ((4, 2), {"unit": "um"}, (None, None, False)),
        ((0.004, 4), {"unit": "nm", "yunit": "um"}, (250, "nm")),
        ((72, 72), {"unit": "inch"}, ()),
        ((118.11, 118.11), {"unit": "cm"}, ()),
        ((4, 4), {"unit": "pixel"}, ()),
        ((4, 4), {}, ()),
    ],
)
def test_imagej_calibration(tmp_path, resolution, metadata, expected):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK[0, 0], imagej=True, resolution=resolution, metadata=metadata)
    assert read_image_metadata(path) == ImageMetadata(1, 1, *expected)


def test_ome_series_have_their_own_calibration(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(STACK[0, 0], metadata={"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65})
        units = {"PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "µm"}
        writer.write(STACK[0, 0], metadata={"PhysicalSizeX": 500, "PhysicalSizeY": 0.5, **units})
    assert read_image_metadata(tmp_path / "a.ome.tif") == ImageMetadata(2, 1, 0.65, "um")
    assert read_image_metadata(tmp_path / "a.ome.tif", 1) == ImageMetadata(2, 1, 500, "nm")


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_dpi_is_not_calibration(tmp_path, suffix):
    Image.fromarray(STACK[0, 0]).save(tmp_path / f"a{suffix}", dpi=(300, 300))
    assert read_image_metadata(tmp_path / f"a{suffix}") == ImageMetadata(1, 1)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_channels_last_stack_without_axis_names(tmp_path, channel_count):
    stack = STACK.transpose(0, 2, 3, 1)[..., :channel_count]
    tifffile.imwrite(tmp_path / "a.tif", stack)
    assert read_image_metadata(tmp_path / "a.tif") == ImageMetadata(5, channel_count)
    assert np.array_equal(read_image(tmp_path / "a.tif", 3), stack[3])


def test_ome_companion_file_gives_channels_and_calibration(tmp_path):
    root = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'
    xml = root.format(1) + '<BinaryOnly MetadataFile="a.companion.ome" UUID="urn:uuid:0"/></OME>'
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK[0], description=xml, metadata=None)
    (tmp_path / "a.companion.ome").write_text(
        root.format(0) + '<Image><Pixels DimensionOrder="XYCZT" SizeC="2" PhysicalSizeX="0.5">'
        '<TiffData IFD="0" PlaneCount="2"><UUID FileName="a.ome.tif">urn:uuid:1</UUID></TiffData>'
        "</Pixels></Image></OME>"
    )
    assert read_image_metadata(tmp_path / "a.ome.tif") == ImageMetadata(1, 2, 0.5, "um")
    assert np.array_equal(read_image(tmp_path / "a.ome.tif"), STACK[0].transpose(1, 2, 0))
