"""ImageJ ROIs: one ZIP archive of the ROI Manager, or one `.roi` file, per image."""

import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.data.builder import NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.formats.viewer_files import Plane, ViewerImage, add_images, match_viewer_files
from keras_ese.data.region_operations import subtract_masks
from keras_ese.data.shape_group import rasterize_rings
from keras_ese.data.text_files import wrap_parse_errors
from keras_ese.shapes.primitives import make_ellipse, make_rectangle

if TYPE_CHECKING:
    from roifile import ImagejRoi

# `predict` names each ROI with its row and its class.
_PREDICTED_ROI_NAME = re.compile(r"\d{4,} (?P<class_name>.+)")


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the ROI files and ROI archives that are named after an image."""
    archive_paths = filter(_is_roi_archive, directory.list_files(".zip"))
    return match_viewer_files([*archive_paths, *directory.list_files(".roi")], directory)


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the ROIs of each file to `builder`."""
    builder.annotation_term = "ROI"
    for image in add_images(label_files, builder):
        with wrap_parse_errors(image.record.label_path):
            rois = _read_rois(image.record.label_path)
            # Without a selected page, the indices of a flat stack can be the channels of one image.
            image.validate_planes([_get_plane(roi) for roi in rois if not roi.position])
            for number, roi in enumerate(rois, 1):
                if image.contains_plane(_get_plane(roi)):
                    _add_roi(roi, number, image, builder)
    if directory.path.is_dir():
        builder.report_unlabeled_images(directory.image_paths)


def _is_roi_archive(path: Path) -> bool:
    """Test whether a file is a ZIP archive of nothing but ROIs."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".roi") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _read_rois(path: Path) -> list[ImagejRoi]:
    """Read the ROIs of an archive, or the one of a `.roi` file."""
    import roifile

    try:
        content = roifile.roiread(path)
    except (zipfile.BadZipFile, zlib.error, struct.error) as error:
        raise ValueError(error) from error
    return content if isinstance(content, list) else [content]


def _get_plane(roi: ImagejRoi) -> Plane:
    """Convert the position of an ROI, which counts from 1 and is 0 if it is not set."""
    indices = roi.z_position or roi.position, roi.t_position
    return Plane(*(index - 1 if index else None for index in indices))


def _add_roi(roi: ImagejRoi, number: int, image: ViewerImage, builder: DatasetBuilder) -> None:
    """Add one instance, or one fault, for an ROI."""
    record = image.record
    match = _PREDICTED_ROI_NAME.fullmatch(roi.name)
    class_name = match["class_name"] if match else "object"
    left, top, right, bottom = roi.left, roi.top, roi.right, roi.bottom
    if roi.composite:
        rings = [image.convert_ring(ring) for ring in roi.coordinates(multi=True)]
        masks = rasterize_rings(rings, record.size)
        while len(masks) > 1:  # The paths of a composite ROI combine by the even-odd rule.
            pair = [masks.pop(), masks.pop()]
            masks.append(subtract_masks(coco_mask.merge(pair), [coco_mask.merge(pair, True)]))
        builder.add_instance(record, class_name, number, masks=masks)
        return
    if roi.roitype.name in ("POLYGON", "FREEHAND", "TRACED"):
        ring = np.ravel(roi.coordinates()).astype(float).tolist()
    elif roi.roitype.name == "OVAL":
        x_radius, y_radius = (right - left) / 2, (bottom - top) / 2
        ring = make_ellipse(left + x_radius, top + y_radius, x_radius, y_radius)
    elif roi.roitype.name == "RECT" and roi.subtype.name not in ("TEXT", "IMAGE"):
        ring = make_rectangle(left, top, right, bottom)
    else:
        builder.skip_annotation(record, number, NO_AREA)
        return
    builder.add_instance(record, class_name, number, [image.convert_ring(ring)])
