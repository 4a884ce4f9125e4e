"""Detection of a dataset's annotation format, and selection of the label files of a split."""

import logging
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from keras_ese.common.files import JOURNAL_FILENAME
from keras_ese.common.validation import validate_choice
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.formats import (
    cityscapes,
    coco,
    ctc,
    cvat,
    geojson,
    imagej,
    isat,
    label_images,
    label_studio,
    labelme,
    via,
    voc,
    voc_boxes,
    yolo,
)
from keras_ese.data.naming_conventions import (
    is_image_directory_name,
    is_label_directory_name,
    parse_split_name,
)
from keras_ese.errors import DataError

logger = logging.getLogger(__name__)

# In order of priority, which decides between formats whose files are at the same depth.
FORMAT_READERS: dict[str, ModuleType] = {
    "coco": coco,
    "cvat": cvat,
    "labelme": labelme,
    "via": via,
    "yolo": yolo,
    "voc": voc,
    "isat": isat,
    "label_studio": label_studio,
    "cityscapes": cityscapes,
    "ctc": ctc,
    "label_images": label_images,
    "geojson": geojson,
    "imagej": imagej,
    "voc_boxes": voc_boxes,
}
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


class DiscoveredLabels(NamedTuple):
    """The label files of one format in a dataset.

    Attributes:
        format: A key of `FORMAT_READERS`.
        directory: The dataset's files.
        label_files: The label files of all splits.
        other_format_paths: One example file for each other format in the dataset.
    """

    format: str
    directory: DatasetDirectory
    label_files: list[LabelFile]
    other_format_paths: tuple[Path, ...] = ()

    def list_splits(self) -> tuple[str, ...]:
        """List the split names, or none if there is only one split, which cannot be held out."""
        files_by_split = self._group_by_split()
        if len(files_by_split) < 2:
            return ()
        names = filter(None, files_by_split)
        return tuple(sorted(names, key=lambda name: (_SPLIT_ORDER.get(name, 3), name)))

    def select_split(self, split: str | None) -> tuple[str | None, list[LabelFile]]:
        """Select the label files of one split.

        Args:
            split: The name of the split. `None` selects `train`, or the only split.

        Returns:
            The canonical name of the split, if it has one, and its label files.

        Raises:
            DataError: If the dataset has no labels in that split.
        """
        files_by_split, path = self._group_by_split(), self.directory.path
        for other_path in self.other_format_paths:
            logger.warning(
                "Reading the %s labels and ignoring those in another format, such as %s. "
                "Set `format` to select the format.",
                self.format,
                other_path,
            )
        if split is None and len(files_by_split) == 1 and not self._has_unlabeled_train_split():
            return next(iter(files_by_split)), self.label_files
        if split is not None:
            name = parse_split_name(split) or split
        elif "train" not in files_by_split and "trainval" in files_by_split:
            name = "trainval"
        else:
            name = "train"
        if name in files_by_split:
            if None in files_by_split:
                skipped_path = files_by_split[None][0].path
                logger.warning("Skipping %s, which belongs to no split.", skipped_path)
            return name, files_by_split[name]
        if set(files_by_split) == {None} and name == (parse_split_name(path.stem) or "train"):
            return name, self.label_files
        available = ", ".join(self.list_splits() or filter(None, files_by_split)) or "none"
        raise DataError(f"{path} has no labels in a {name!r} split. Its splits are: {available}.")

    def _group_by_split(self) -> dict[str | None, list[LabelFile]]:
        """Group the files by split. Files in no split are `train` if only other splits exist."""
        files_by_split: dict[str | None, list[LabelFile]] = {}
        for label_file in self.label_files:
            files_by_split.setdefault(label_file.split, []).append(label_file)
        if None in files_by_split and len(files_by_split) > 1 and "train" not in files_by_split:
            files_by_split["train"] = files_by_split.pop(None)
        return files_by_split

    def _has_unlabeled_train_split(self) -> bool:
        """Test for `train` files without labels, which `val` or `test` must not substitute for."""
        return self.label_files[0].split in ("val", "test") and any(
            self.directory.infer_split(path, path.suffix in (".json", ".xml")) == "train"
            for path in self.directory.list_files("")
        )


def discover_labels(path: str | Path, format: str | None = None) -> DiscoveredLabels:
    """Find the label files of a dataset.

    Args:
        path: A dataset directory or an annotation file.
        format: A key of `FORMAT_READERS`. By default it is the format with the shallowest files.

    Raises:
        ConfigError: If `format` is unknown.
        DataError: If `path` does not exist or contains no labels.
    """
    if format is not None:
        validate_choice("label format", format, FORMAT_READERS)
    if not Path(path).exists():
        raise DataError(f"{path}: no such file or directory.")
    directory = DatasetDirectory(Path(path))
    candidates = [
        DiscoveredLabels(name, directory, label_files)
        for name, reader in FORMAT_READERS.items()
        if format in (None, name) and (label_files := reader.find_label_files(directory))
    ]
    if not candidates:
        if labels := _discover_sibling_labels(directory.path, format):
            return labels
        raise DataError(_describe_missing_labels(directory))
    # VOC boxes often accompany masks, which training can use at any depth.
    candidates = [labels for labels in candidates if labels.format != "voc_boxes"] or candidates
    selected = min(candidates, key=_compute_depth)
    # The masks of other formats, such as VOC, are also detected as label images.
    other_format_paths = tuple(
        candidate.label_files[0].path
        for candidate in candidates
        if candidate.format not in (selected.format, "label_images")
    )
    return selected._replace(other_format_paths=other_format_paths)


def _compute_depth(labels: DiscoveredLabels) -> int:
    """Compute the depth of the shallowest file, not counting label and split directories."""
    return min(
        sum(not (is_label_directory_name(name) or parse_split_name(name)) for name in parent_names)
        for parent_names in {label_file.path.parts[:-1] for label_file in labels.label_files}
    )


def _discover_sibling_labels(path: Path, format: str | None) -> DiscoveredLabels | None:
    """Find the labels of `images/` or `images/val/` in the parent directory of `images/`."""
    split = parse_split_name(path.name)
    image_directory = path.parent if split and not is_image_directory_name(path.name) else path
    if not (path.is_dir() and is_image_directory_name(image_directory.name)):
        return None
    try:
        labels = discover_labels(image_directory.parent, format)
    except DataError:
        return None
    if split:
        _, label_files = labels.select_split(split)
        return labels._replace(label_files=label_files)
    return labels


def _describe_missing_labels(directory: DatasetDirectory) -> str:
    """Format the error message for a dataset that contains no labels."""
    path = directory.path
    if cellpose_paths := directory.list_files("_seg.npy"):
        return (
            f"{cellpose_paths[0]} is a Cellpose pickle, which is not loaded because it can execute "
            "code. Save the masks as PNG or TIFF in Cellpose, with names such as a_cp_masks.png."
        )
    if path.suffix.lower() == ".zip":
        return f"{path} is an archive. Extract it, and pass the extracted directory."
    if (path / JOURNAL_FILENAME).exists():
        return (
            f"{path} is an output directory of `predict`. "
            "Pass one of its subdirectories: coco, labelme or yolo."
        )
    return (
        f"{path}: found no labels. The supported formats are COCO JSON, CVAT XML, YOLO-seg, "
        "LabelMe, VIA, Pascal VOC, SBD, ISAT, Label Studio JSON, GeoJSON, ImageJ ROIs, Cityscapes, "
        "the Cell Tracking Challenge, and label images that are in a directory named masks or "
        "labels or have names such as a_mask.png."
    )
