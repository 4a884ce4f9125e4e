"""Cityscapes: `*_instanceIds.png` maps, in which an instance has the ID `1000 * class + index`."""

import re
from collections.abc import Sequence

from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.mask_values import convert_to_instance_ids
from keras_ese.imaging.decoding import read_label_image
from keras_ese.shapes.rle import encode_label_image

_MAP_SUFFIX = re.compile(r"_gt(Fine|Coarse)_instanceIds\.png$")
_INSTANCE_CLASS_NAMES = "person rider car truck bus caravan trailer train motorcycle bicycle"
_NAME_BY_CLASS_ID = dict(enumerate(_INSTANCE_CLASS_NAMES.split(), 24))
_IDS_PER_CLASS = 1000


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the instance maps: the fine ones, or else the coarse ones."""
    paths = directory.list_files("_gtfine_instanceids.png")
    paths = paths or directory.list_files("_gtcoarse_instanceids.png")
    return [LabelFile(path, directory.infer_split(path)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add each map to `builder`. The plain ID of a class that has instances is a crowd region."""
    class_ids = set()
    for path, split, _ in label_files:
        ids = convert_to_instance_ids(read_label_image(path)[..., 0], path)
        image_name = _MAP_SUFFIX.sub("_leftImg8bit", path.name)
        image_path = directory.resolve_image_paths([image_name], path, split)[0]
        if record := builder.add_image(image_path, path, ids.shape):
            for value, rle in encode_label_image(ids):
                is_crowd = value < _IDS_PER_CLASS
                class_id = value if is_crowd else value // _IDS_PER_CLASS
                if not is_crowd or class_id in _NAME_BY_CLASS_ID:
                    class_ids.add(class_id)
                    builder.add_instance(record, class_id, value, masks=[rle], is_crowd=is_crowd)
    for class_id in sorted(class_ids):
        name = _NAME_BY_CLASS_ID.get(class_id)
        builder.declare_class(class_id, f"{class_id} ({name})" if name else str(class_id), class_id)
