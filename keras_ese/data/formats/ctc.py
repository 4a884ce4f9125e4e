"""The Cell Tracking Challenge: `01/t000.tif` is labeled by `01_GT/SEG/man_seg000.tif`."""

import re
from collections.abc import Sequence
from pathlib import Path

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.mask_values import read_instance_ids
from keras_ese.errors import DataError
from keras_ese.shapes.rle import encode_label_image

_MASK_NAME = re.compile(r"man_(?:seg|track)(?P<frame>[\d_]+)\.tif")


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find one mask per frame. The silver truth, `_ST`, is preferred, because it is complete."""
    paths = [path for path in directory.list_files(".tif") if _MASK_NAME.fullmatch(path.name)]
    # Tracking markers alone are returned so that `read_labels` rejects them with their cause.
    paths = [path for path in paths if path.name.startswith("man_seg")] or paths
    path_by_image = {_get_image_path(path): path for path in sorted(paths)}
    return [
        LabelFile(path, directory.infer_split(path), image_path)
        for image_path, path in path_by_image.items()
    ]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the instances of each mask to `builder`."""
    for path, _, image_path in label_files:
        if path.name.startswith("man_track"):
            raise DataError(f"{path} has tracking markers, not outlines. Add the SEG directory.")
        if path.name.startswith("man_seg_"):
            raise DataError(f"{path} labels one slice of a 3D frame. Save the slice as a 2D image.")
        instance_ids = read_instance_ids(path, builder.page)
        if record := builder.add_image(image_path or path, path, instance_ids.shape):
            for instance_id, rle in encode_label_image(instance_ids):
                builder.add_instance(record, "object", instance_id, masks=[rle])


def _get_image_path(mask_path: Path) -> Path:
    """Return the path of the frame that a mask labels."""
    truth_directory = mask_path.parent.parent
    sequence_name = re.sub(r"_(GT|ST)$", "", truth_directory.name)
    return (
        truth_directory.parent / sequence_name / _MASK_NAME.sub(r"t\g<frame>.tif", mask_path.name)
    )
