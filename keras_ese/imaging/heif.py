"""Decoding of HEIC and other HEIF photos."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from keras_ese.common.extras import import_extra
from keras_ese.imaging.reader import ImageReader, PageHeader
from keras_ese.imaging.validation import check_pixel_count


@contextmanager
def open_heif(file: BinaryIO) -> Iterator[ImageReader]:
    """Open the primary image of a HEIF file, with the `heic` extra."""
    pillow_heif = import_extra("pillow_heif", "heic")
    heif_file = pillow_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    yield _HeifReader(heif_file[heif_file.primary_index])


class _HeifReader:
    """An `ImageReader` for one HEIF image. libheif applies the container's rotation."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def count_pages(self) -> int:
        return 1

    def read_header(self, page_index: int) -> PageHeader:
        width, height = self._image.size
        return PageHeader(height, width, 3 if self._image.mode.startswith("RGB") else 1)

    def read_page(self, page_index: int, *, apply_palette: bool) -> tuple[np.ndarray, bool]:
        width, height = self._image.size
        check_pixel_count(height, width)
        return np.array(self._image), self._image.has_alpha
