"""Selection of the reader for an image file, by its content."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, UnidentifiedImageError

from keras_ese.errors import ImageError
from keras_ese.imaging.heif import open_heif
from keras_ese.imaging.microscopy import open_czi, open_lif, open_nd2
from keras_ese.imaging.pillow import PillowReader
from keras_ese.imaging.reader import ImageReader
from keras_ese.imaging.tiff import open_tiff

type ImageFile = str | os.PathLike[str] | bytes
type ImageSource = str | os.PathLike[str] | bytes | np.ndarray | Image.Image

_SIGNATURE_LENGTH = 32
_OPENER_BY_SIGNATURE = {
    re.compile(rb"II[*+]\x00|MM\x00[*+]"): open_tiff,
    # AVIF, which Pillow reads, can also have the generic brand mif1.
    re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(?!.*avi[fs]))", re.DOTALL): open_heif,
    re.compile(rb"\xda\xce\xbe\x0a"): open_nd2,
    re.compile(rb"ZISRAWFILE"): open_czi,
    re.compile(rb"\x70\x00\x00\x00....\x2a", re.DOTALL): open_lif,
}


@contextmanager
def open_image(source: ImageFile) -> Iterator[ImageReader]:
    """Open a path, or the bytes of an image file."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(os.fspath(source), "rb") as file:
        signature = file.read(_SIGNATURE_LENGTH)
        file.seek(0)
        for pattern, open_format in _OPENER_BY_SIGNATURE.items():
            if pattern.match(signature):
                with open_format(file) as reader:
                    yield reader
                return
        yield PillowReader(file)


@contextmanager
def wrap_decode_errors(source: ImageSource) -> Iterator[None]:
    """Convert any decoder exception to an `ImageError` that names `source`."""
    source_name = source if isinstance(source, str | os.PathLike) else "The image"
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("not an image in a supported format, or corrupt.", source_name) from None
    except ImageError as error:
        raise ImageError(error.reason, source_name) from None
    except Exception as error:  # Each decoder library has its own exception types.
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise ImageError(f"cannot be read: {cause}.", source_name) from error
