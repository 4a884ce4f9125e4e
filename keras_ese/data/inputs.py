"""Expansion of a command's input paths to image files and their COCO image IDs."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_ese.data.dataset import Dataset
from keras_ese.data.directory import DatasetDirectory
from keras_ese.data.formats import coco
from keras_ese.data.mask_pairing import MaskMatcher, find_masks
from keras_ese.data.naming_conventions import is_image_directory_name, is_label_directory_name
from keras_ese.data.text_files import detect_json_format
from keras_ese.errors import DataError, ImageError
from keras_ese.imaging.decoding import read_label_image
from keras_ese.imaging.listing import find_images

logger = logging.getLogger(__name__)

_ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml")
_MAX_IMAGE_ID_DIGITS = 15
# In a mask, at least this fraction of the foreground pixels equals an adjacent pixel.
_MIN_REPEATED_FRACTION = 0.8
# In a binary mask, JPEG compression leaves this fraction of the foreground within the tolerance.
_MIN_BINARY_FRACTION = 0.9
_JPEG_TOLERANCE = 32


def find_inputs(paths: Sequence[Path]) -> dict[Path, int | str | None]:
    """Find the images that `paths` refer to, and their image IDs.

    An ID comes from a COCO file that is in `paths`, in the image's directory or just above it. If
    no image has such an ID and all filenames are distinct numbers, the numbers are the IDs, as in
    the COCO dataset.

    Args:
        paths: Image files, directories and annotation files. Masks that belong to another image
            in a directory are skipped.

    Returns:
        A mapping from the absolute path of each image to its ID, or to `None` if it has none.

    Raises:
        DataError: If a path is missing or unreadable, or `paths` refer to no images.
    """
    id_by_path: dict[Path, int | str | None] = {}
    search_directories: dict[Path, None] = {}  # An ordered set.
    for path in (Path(os.path.abspath(path)) for path in paths):
        if path.suffix.lower() not in _ANNOTATION_SUFFIXES or not path.is_file():
            for image_path in _find_non_mask_images(path) if path.is_dir() else find_images(path):
                id_by_path.setdefault(image_path)
                # Annotations are siblings of `images/`, so `images/val/a.jpg` needs one more level.
                level_count = 3 if is_image_directory_name(image_path.parent.parent.name) else 2
                search_directories |= dict.fromkeys(image_path.parents[:level_count])
        elif detect_json_format(path) == "coco":
            id_by_path |= coco.read_image_ids(path, DatasetDirectory(path))
        else:
            dataset = Dataset.load(path, keep_missing=True)
            id_by_path |= dict.fromkeys(sample.path for sample in dataset)
    if not id_by_path:
        raise DataError(f"{paths[0]} lists no images. Pass image files or their directory.")

    for directory in search_directories:
        for coco_path in _list_coco_files(directory):
            # The user did not pass this file, so its corruption must not stop the command.
            with suppress(DataError):
                coco_ids = coco.read_image_ids(coco_path, DatasetDirectory(coco_path))
                for image_path, image_id in coco_ids.items():
                    if image_path in id_by_path and id_by_path[image_path] is None:
                        id_by_path[image_path] = image_id

    numeric_ids = {
        int(path.stem)
        for path in id_by_path
        if path.stem.isdecimal() and len(path.stem) <= _MAX_IMAGE_ID_DIGITS
    }
    if len(numeric_ids) == len(id_by_path) and set(id_by_path.values()) == {None}:
        return {path: int(path.stem) for path in id_by_path}
    return id_by_path


def _list_coco_files(directory: Path) -> list[Path]:
    """List the readable COCO files in `directory` and in its `annotations` subdirectory."""
    paths = sorted([*directory.glob("*.json"), *directory.glob("annotations/*.json")])
    return [
        path
        for path in paths
        if path.is_file() and os.access(path, os.R_OK) and detect_json_format(path) == "coco"
    ]


def _find_non_mask_images(path: Path) -> list[Path]:
    """List the images under the directory `path`, except the masks of other images there."""
    directory, image_paths = DatasetDirectory(path), list(map(str, find_images(path)))
    candidates = find_masks(directory).intersection(image_paths)
    matcher = MaskMatcher([image for image in image_paths if image not in candidates], directory)
    mask_paths = {
        mask_path
        for mask_path in candidates
        if matcher.match_label_image(mask_path) or matcher.match_instance_mask(mask_path)
        # A file name alone is not sufficient: `face_mask.jpg` can be a photo beside `face.jpg`.
        if any(map(is_label_directory_name, directory.get_parent_names(mask_path)))
        or _has_mask_content(Path(mask_path))
    }
    if mask_paths:
        logger.info("%s: skipping %d masks, such as %s.", path, len(mask_paths), min(mask_paths))
    return [Path(image_path) for image_path in image_paths if image_path not in mask_paths]


def _has_mask_content(path: Path) -> bool:
    """Test whether the pixels of an image file are labels, as opposed to a photo or micrograph."""
    try:
        pixels = read_label_image(path, page=0)
    except ImageError:
        return False  # The file remains an input, so that the command reports the error.
    if path.suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif"):
        return _is_approximately_binary(pixels)
    center = pixels[:-1, :-1]
    equals_right, equals_below = (
        (center == neighbor).all(axis=2) for neighbor in (pixels[:-1, 1:], pixels[1:, :-1])
    )
    # The background is excluded, because a product photo also has a uniform one.
    background = np.quantile(pixels[::4, ::4].astype(np.float32), 0.5, (0, 1), method="lower")
    is_foreground = (center != background).any(axis=2)
    repeated_count = np.count_nonzero((equals_right | equals_below) & is_foreground)
    return bool(repeated_count >= _MIN_REPEATED_FRACTION * np.count_nonzero(is_foreground))


def _is_approximately_binary(pixels: np.ndarray) -> bool:
    """Test whether 8-bit pixels are black and white, except for JPEG artifacts."""
    is_black = pixels.max(axis=2) <= _JPEG_TOLERANCE
    is_white = pixels.min(axis=2) >= 255 - _JPEG_TOLERANCE
    background_count, foreground_count = sorted([is_black.sum(), is_white.sum()], reverse=True)
    return bool(foreground_count >= _MIN_BINARY_FRACTION * (is_black.size - background_count))
