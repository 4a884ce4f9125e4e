"""Pascal VOC, including the exports of LabelMe and CVAT, and the MATLAB files of SBD."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from keras_ese.common.files import normalize_filename
from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.mask_values import RGB_PACKING_WEIGHTS
from keras_ese.data.naming_conventions import parse_split_name
from keras_ese.data.text_files import read_lines, wrap_parse_errors
from keras_ese.errors import DataError
from keras_ese.imaging.decoding import read_label_image
from keras_ese.imaging.listing import find_images
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.rle import decode_cropped_mask, encode_label_image

_VOC_CLASS_NAMES = (
    "_background_,aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,"
    "motorbike,person,pottedplant,sheep,sofa,train,tvmonitor"
)
_INSTANCE_DIRECTORY_NAMES = ("SegmentationObject", "SegmentationObjectPNG")
# The index of the void pixels that VOC draws around each instance.
_VOID_INDEX = 255


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the instance maps of VOC and SBD, with the splits that their list files assign."""
    png_paths = directory.list_files(".png") if directory.path.is_dir() else []
    paths = [path for path in png_paths if _find_map_directory(path)]
    paths += [path for path in directory.list_files(".mat") if path.parent.name == "inst"]
    # Class maps alone are returned so that `read_labels` can reject them with a specific message.
    paths = paths or [path for path in png_paths if path.parent.name == "SegmentationClass"]
    read_splits = cache(read_split_lists)
    label_files = []
    for path in paths:
        map_directory, name = _split_map_path(path)
        listed_split = read_splits(map_directory.parent).get(normalize_filename(name))
        label_files.append(LabelFile(path, listed_split or directory.infer_split(path)))
    return label_files


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the instances of each instance map to `builder`, with classes from its class map."""
    index_images, read_classes = cache(_index_images), cache(_read_classes)
    for label_file in label_files:
        path = label_file.path
        if path.parent.name == "SegmentationClass":
            raise DataError(
                f"{path.parent} has semantic masks only: SegmentationObject is missing. "
                "Export the dataset with instance masks."
            )
        map_directory, image_name = _split_map_path(path)
        root = map_directory.parent
        class_names, class_colors = read_classes(root)
        for class_index, name in enumerate(class_names[1:], 1):
            builder.declare_class(name, name, class_index)
        if path.suffix == ".mat":
            instance_map, class_map = _read_sbd_maps(path)
        else:
            instance_map, class_map = _read_voc_maps(path, class_colors)
        default_image_path = root / "JPEGImages" / f"{image_name}.jpg"
        image_path = index_images(root).get(normalize_filename(image_name), default_image_path)
        record = builder.add_image(image_path, path, instance_map.shape)
        if record is None:
            continue
        for instance_id, rle in encode_label_image(instance_map):
            class_index = _find_majority_class(rle, class_map)
            if 0 < class_index < len(class_names):
                builder.add_instance(record, class_names[class_index], instance_id, masks=[rle])
            else:
                builder.skip_annotation(record, instance_id, "object of an unlisted class")


def _find_map_directory(path: Path) -> Path | None:
    """Find the innermost ancestor of `path` that holds instance maps."""
    return next(
        (parent for parent in path.parents if parent.name in _INSTANCE_DIRECTORY_NAMES), None
    )


def _split_map_path(path: Path) -> tuple[Path, str]:
    """Split a path into the map directory and the image name, which may have subdirectories."""
    map_directory = _find_map_directory(path) or path.parent
    return map_directory, path.relative_to(map_directory).with_suffix("").as_posix()


def _find_majority_class(rle: Rle, class_map: np.ndarray) -> int:
    """Find the most frequent class index in a mask, except background and void; 0 if none."""
    mask, (left, top) = decode_cropped_mask(rle)
    indices = class_map[top : top + mask.shape[0], left : left + mask.shape[1]][mask]
    pixel_counts = np.bincount(indices[(indices > 0) & (indices != _VOID_INDEX)], minlength=1)
    return int(pixel_counts.argmax())


def read_split_lists(root: Path, task: str = "Segmentation") -> dict[str, str]:
    """Map each image stem in a list file such as `train.txt` to its split."""
    paths = [*root.glob(f"ImageSets/{task}/*.txt"), *root.glob("*.txt")]
    split_lists = sorted((split, path) for path in paths if (split := parse_split_name(path.stem)))
    # `trainval` is read first, so that `train` and `val` override it.
    split_lists.sort(key=lambda split_list: split_list[0] != "trainval")
    return {
        normalize_filename(stem): split for split, path in split_lists for stem in read_lines(path)
    }


def _index_images(root: Path) -> dict[str, Path]:
    """Map the normalized stem of each image, with and without subdirectories, to its path."""
    directories = [path for path in (root / "JPEGImages", root / "img") if any(path.rglob("*.*"))]
    path_by_name: dict[str, Path] = {}
    for directory in directories:
        for path in find_images(directory):
            path_by_name.setdefault(normalize_filename(path.stem), path)
            name = path.relative_to(directory).with_suffix("").as_posix()
            path_by_name[normalize_filename(name)] = path
    return path_by_name


def _make_voc_palette() -> list[int]:
    """Compute VOC's 256 packed colors: bit `3 * i + c` of an index is bit `7 - i` of channel c."""
    bit_positions = np.arange(9).reshape(3, 3)
    bits = (np.arange(256)[:, None, None] >> bit_positions) & 1
    colors = (bits << np.array([[7], [6], [5]])).sum(axis=1)
    return (colors @ RGB_PACKING_WEIGHTS).tolist()


def _read_classes(root: Path) -> tuple[list[str], list[int]]:
    """Read the class names and their packed colors, with the background first."""
    palette = _make_voc_palette()
    if (path := root / "labelmap.txt").is_file():
        # CVAT writes rows of `name:r,g,b:parts:actions`.
        rows = [line.split(":") for line in read_lines(path) if line and not line.startswith("#")]
        rows.sort(key=lambda row: row[0] != "background")
        with wrap_parse_errors(path):
            colors = [
                int(np.array(row[1].split(","), int) @ RGB_PACKING_WEIGHTS) if row[1] else default
                for row, default in zip(rows, palette, strict=False)
            ]
        return [row[0] for row in rows], colors
    for path in (root / "class_names.txt", root / "labels.txt"):
        if path.is_file():
            return [line for line in read_lines(path) if line not in ("", "__ignore__")], palette
    return _VOC_CLASS_NAMES.split(","), palette


def _read_voc_maps(path: Path, class_colors: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Read the instance ID and the class index of each pixel from a pair of PNG files."""
    map_directory, _ = _split_map_path(path)
    class_directory = map_directory.with_name(map_directory.name.replace("Object", "Class"))
    class_path = class_directory / path.relative_to(map_directory)
    instance_map, class_map = read_label_image(path), read_label_image(class_path)
    if instance_map.shape[:2] != class_map.shape[:2]:
        raise DataError(
            f"{path} and {class_path} must have the same height and width. "
            f"Received: {instance_map.shape[:2]} and {class_map.shape[:2]}."
        )
    if instance_map.shape[2] == 1:
        instance_map, void_id = instance_map[..., 0], _VOID_INDEX
    else:
        instance_map = instance_map @ RGB_PACKING_WEIGHTS
        void_id = _make_voc_palette()[_VOID_INDEX]
    if class_map.shape[2] == 3:
        colors, color_indices = np.unique(class_map @ RGB_PACKING_WEIGHTS, return_inverse=True)
        indices = [class_colors.index(color) if color in class_colors else 0 for color in colors]
        class_map = np.array(indices)[color_indices]
    return np.where(instance_map == void_id, 0, instance_map), class_map.reshape(instance_map.shape)


def _read_sbd_maps(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read the instance ID and the class index of each pixel from a MATLAB file."""
    from scipy.io import loadmat, matlab

    with wrap_parse_errors(path):
        try:
            content = loadmat(path)["GTinst"][0, 0]
        except (matlab.MatReadError, OSError) as error:
            raise ValueError(str(error)) from None
        instance_map = content["Segmentation"].astype(np.int32)
        instance_map[instance_map == _VOID_INDEX] = 0
        class_by_instance = np.append(0, content["Categories"]).astype(np.int32)
        return instance_map, class_by_instance[instance_map]
