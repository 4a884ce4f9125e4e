"""The parts of OME-XML that locate the planes of one file and calibrate them."""

import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tifffile

from keras_ese.imaging.calibration import Calibration, create_calibration

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_DEFAULT_UNIT = "um"


class OmeDocument:
    """The OME-XML of one TIFF file, which can describe a set of several files."""

    def __init__(self, xml: str, path: Path | None) -> None:
        """Parse the XML that is stored in the TIFF file at `path`, or in memory if it is `None`."""
        from defusedxml import ElementTree  # Deferred, because most images have no XML.

        self._root: Element = ElementTree.fromstring(xml)
        self._uuid = self._root.get("UUID", "").lower()
        self._filename = path and path.name
        # The XML of a set can be stored once, in a companion file that the others refer to.
        reference = self._root.find("{*}BinaryOnly")
        if reference is not None and path is not None:
            companion_path = path.parent / Path(reference.get("MetadataFile", "")).name
            if companion_path.is_file():
                self._root = ElementTree.fromstring(_read_companion_xml(companion_path))
        self._is_binary_only = reference is not None
        self._all_pixels = self._root.findall("{*}Image/{*}Pixels")

    def is_multi_file(self) -> bool:
        """Test whether the XML lists the planes of a set of files."""
        uuids = self._root.iterfind(".//{*}TiffData/{*}UUID")
        file_count = len({(uuid.text, uuid.get("FileName")) for uuid in uuids})
        return file_count > (0 if self._is_binary_only else 1)

    def list_local_pages(self, ifd_count: int) -> list[tuple[int, list[int]]]:
        """List each page of this file as its image index and the IFD index of each channel."""
        pages = []
        for image_index, pixels in enumerate(self._all_pixels):
            ifds_by_page: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
            # `DimensionOrder` lists the fastest axis first.
            axes = pixels.get("DimensionOrder", "XYCZT")[:1:-1]
            sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in axes}
            sizes["C"] = len(pixels.findall("{*}Channel")) or sizes["C"]
            shape = tuple(sizes.values())
            for data in filter(self._is_local, pixels.iterfind("{*}TiffData")):
                first_position = [int(data.get(f"First{axis}", 0)) for axis in axes]
                first_plane = int(np.ravel_multi_index(first_position, shape))
                plane_count = int(data.get("PlaneCount", 1 if "IFD" in data.attrib else ifd_count))
                for offset in range(min(plane_count, math.prod(shape) - first_plane)):
                    position = list(map(int, np.unravel_index(first_plane + offset, shape)))
                    channel = position.pop(axes.index("C"))
                    ifds_by_page[tuple(position)][channel] = int(data.get("IFD", 0)) + offset
            for _, ifds in sorted(ifds_by_page.items()):
                pages.append((image_index, [ifds[channel] for channel in sorted(ifds)]))
        return pages

    def read_calibration(self, image_index: int) -> Calibration | None:
        """Read the physical pixel size of an image, if it has one."""
        if image_index >= len(self._all_pixels):
            return None
        pixels = self._all_pixels[image_index]
        width = float(pixels.get("PhysicalSizeX", 0))
        height = float(pixels.get("PhysicalSizeY", width))
        unit = pixels.get("PhysicalSizeXUnit", _DEFAULT_UNIT)
        return create_calibration(width, height, unit, pixels.get("PhysicalSizeYUnit"))

    def _is_local(self, data: Element) -> bool:
        """Test whether a `TiffData` element refers to this file. The UUID survives renaming."""
        uuid = data.find("{*}UUID")
        if uuid is None:
            return True
        if self._uuid and uuid.text:
            return uuid.text.strip().lower() == self._uuid
        return uuid.get("FileName") == self._filename


def _read_companion_xml(path: Path) -> str | bytes:
    is_tiff = path.suffix.lower() not in (".ome", ".xml")
    return (tifffile.tiffcomment(path) or "") if is_tiff else path.read_bytes()
