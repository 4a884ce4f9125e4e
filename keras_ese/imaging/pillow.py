"""Decoding of the formats that Pillow identifies, at their full bit depth."""

from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from keras_ese.errors import ImageError
from keras_ese.imaging.orientation import Orientation
from keras_ese.imaging.reader import PageHeader

# The Pillow modes that require no color conversion, besides the integer modes that start with I.
_SUPPORTED_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "F")
_ALPHA_MODES = ("LA", "RGBA")

# The byte offsets and the color types of a PNG file's IHDR chunk.
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOR_TYPE_OFFSET = 25
_PNG_GRAY = 0
_PNG_GRAY_ALPHA = 4


class PillowReader:
    """An `ImageReader` for JPEG, PNG and the other formats that Pillow identifies."""

    def __init__(self, file: BinaryIO) -> None:
        """Read the header of a file that is at offset 0."""
        self._file = file
        header = file.read(_PNG_COLOR_TYPE_OFFSET + 1)
        self._image = Image.open(file)
        is_16_bit_png = self._image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16
        self._16_bit_png_color_type = header[_PNG_COLOR_TYPE_OFFSET] if is_16_bit_png else None

    def count_pages(self) -> int:
        """Count the frames of the file."""
        # The extra frames of a phone's JPEG (MPO) are previews and depth maps, not pages.
        return 1 if self._image.format == "MPO" else getattr(self._image, "n_frames", 1)

    def read_header(self, page_index: int) -> PageHeader:
        """Describe the first frame, because all frames have its size."""
        image = self._image
        is_gray = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        is_gray = is_gray or self._16_bit_png_color_type == _PNG_GRAY_ALPHA
        height, width = _read_orientation(image).transform_size(image.height, image.width)
        return PageHeader(height, width, 1 if is_gray else 3)

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        """Decode a frame to upright pixels, and return whether their last channel is alpha."""
        image = self._image
        image.seek(page_index)
        # Pillow reduces multi-channel images to 8 bits, so other libraries decode those.
        if self._16_bit_png_color_type not in (None, _PNG_GRAY) or _is_16_bit_pnm(image):
            pixels = self._decode_with_opencv()
            return _read_orientation(image).transform_pixels(pixels), False
        if image.format == "JPEG2000" and image.mode not in ("P", "PA", "CMYK"):
            import imagecodecs  # Deferred, because only this format requires it.

            pixels = imagecodecs.jpeg2k_decode(self._read_content())
            if pixels.dtype != np.uint8:
                return pixels, image.mode in _ALPHA_MODES
        return convert_pillow_image(image, apply_palette)

    def _decode_with_opencv(self) -> np.ndarray:
        pixels = cv2.imdecode(np.frombuffer(self._read_content(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ImageError(f"the {self._image.format} data is corrupt.")
        if pixels.ndim == 2:
            return pixels
        # OpenCV returns BGR or BGRA.
        is_gray = self._16_bit_png_color_type == _PNG_GRAY_ALPHA
        return pixels[..., :1] if is_gray else pixels[..., 2::-1]

    def _read_content(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


def convert_pillow_image(image: Image.Image, apply_palette: bool) -> tuple[np.ndarray, bool]:
    """Convert to upright grayscale or RGB pixels, and return whether the last channel is alpha."""
    orientation = _read_orientation(image)
    if image.mode == "P" and apply_palette:
        image = image.convert("RGBA")
    elif image.mode not in _SUPPORTED_MODES and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return orientation.transform_pixels(np.asarray(image)), image.mode in _ALPHA_MODES


def _is_16_bit_pnm(image: ImageFile.ImageFile) -> bool:
    """Test for a PGM or PPM file that Pillow would rescale from a maximum value above 255."""
    if image.format != "PPM" or image.mode not in ("I", "RGB"):
        return False
    # The last argument of Pillow's PNM decoders is the maximum value.
    arguments = image.tile[0].args
    return image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255)


def _read_orientation(image: Image.Image) -> Orientation:
    # If a PNG has no EXIF chunk before its pixel data, `getexif` decodes the whole image.
    if image.format == "PNG" and "exif" not in image.info:
        return Orientation()
    return Orientation.from_exif_tag(image.getexif().get(ExifTags.Base.Orientation, 1))
