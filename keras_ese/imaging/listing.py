"""Discovery of the image files under a list of paths."""

import os
from collections.abc import Iterable
from pathlib import Path

from keras_ese.common.files import walk_files
from keras_ese.errors import ImageError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff"}
    | {".avif", ".bmp", ".gif", ".jp2", ".pgm", ".ppm", ".webp"}
    | {".j2k", ".pbm", ".pnm", ".btf", ".tf8"}
    # These formats require an extra. Without it, reading fails with its install command.
    | {".heic", ".heif", ".hif", ".nd2", ".czi", ".lif"}
)

_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    # Camera RAW formats.
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".orf"}
    | {".pef", ".raf", ".raw", ".rw2", ".sr2", ".srw", ".x3f"}
    # Microscope and slide scanner formats.
    | {".bif", ".c01", ".dm3", ".dm4", ".dv", ".ets", ".flex", ".ics", ".ims", ".isyntax", ".lof"}
    | {".lsm", ".mrc", ".mrxs", ".ndpi", ".oib", ".oif", ".oir", ".qptiff", ".r3d", ".scn", ".stk"}
    | {".svs", ".vms", ".vsi", ".zvi"}
    # Medical and scientific formats.
    | {".dcm", ".dicom", ".fit", ".fits", ".mha", ".nii", ".nii.gz", ".nrrd"}
    # Other raster formats.
    | {".dds", ".exr", ".hdr", ".ico", ".jxl", ".jxr", ".pcx", ".psb", ".psd", ".tga", ".xcf"}
)


def is_image_filename(name: str) -> bool:
    """Test whether a filename has one of `IMAGE_SUFFIXES`, ignoring case."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_unsupported_image_filename(name: str) -> bool:
    """Test whether a filename has the suffix of an image format that is not read, ignoring case."""
    return name.lower().endswith(tuple(_UNSUPPORTED_IMAGE_SUFFIXES))


def find_images(paths: str | Path | Iterable[str | Path]) -> list[Path]:
    """List image files, in order and without duplicates.

    Args:
        paths: Files, which are listed regardless of their suffix, and directories, which are
            searched recursively.

    Raises:
        ImageError: If a path does not exist, or a directory contains no images.
    """
    images_by_absolute_path: dict[str, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise ImageError("no such file or directory.", path)
        if path.is_dir():
            file_paths = list(filter(is_image_filename, walk_files(path)))
        else:
            file_paths = [str(path)]
        if not file_paths:
            raise ImageError("no images in this directory.", path)
        for file_path in file_paths:
            images_by_absolute_path.setdefault(os.path.abspath(file_path), Path(file_path))
    return list(images_by_absolute_path.values())
