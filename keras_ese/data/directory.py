"""An index of the files of a dataset, which resolves image names and infers splits."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from keras_ese.common.files import normalize_filename, walk_files
from keras_ese.data.naming_conventions import (
    is_annotation_tool_name,
    is_generic_name,
    is_image_directory_name,
    is_label_directory_name,
    parse_split_name,
)
from keras_ese.data.text_files import detect_json_format
from keras_ese.imaging.listing import is_image_filename


class LabelFile(NamedTuple):
    """An annotation file or a label image.

    Attributes:
        path: The path of the file.
        split: The split that the file belongs to, if any.
        image_path: The image that the file annotates, if that is known before the file is parsed.
    """

    path: Path
    split: str | None
    image_path: Path | None = None


class _ImageMatch(NamedTuple):
    """An image file, or `""` for none, and how many trailing components it shares with a name."""

    component_count: float
    path: str


class DatasetDirectory:
    """The files of a dataset. The directory tree is listed once, on first use.

    Attributes:
        path: The absolute path of the directory or file that the user passed.
        root: The directory that is searched for images. If `path` is a label directory such as
            `annotations/` or `labels/train/`, this is the dataset directory that contains it.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.root = _find_dataset_root(self.path if self.path.is_dir() else self.path.parent)
        self._detect_json_format = cache(detect_json_format)
        self._get_relative_parts = cache(lambda parent: Path(parent).relative_to(self.root).parts)

    @cached_property
    def image_paths(self) -> list[str]:
        """The paths of all image files under `root`, including label images."""
        return list(filter(is_image_filename, self._file_paths))

    def list_files(self, *suffixes: str) -> list[Path]:
        """List the files at or under `path` that end with one of the lowercase `suffixes`."""
        if self.path.is_file():
            return [self.path] if self.path.name.lower().endswith(suffixes) else []
        prefix = os.path.join(self.path, "")
        return [
            Path(path)
            for path in self._file_paths
            if path.lower().endswith(suffixes) and path.startswith(prefix)
        ]

    def list_json_files(self, format: str) -> list[Path]:
        """List the JSON files at or under `path` that contain annotations in `format`."""
        paths = self.list_files(".json")
        return [path for path in paths if self._detect_json_format(path) == format]

    def get_parent_names(self, path: str | Path) -> tuple[str, ...]:
        """Return the names of the directories between `root` and a file, outermost first."""
        return self._get_relative_parts(os.path.dirname(path))

    def infer_split(self, path: str | Path, use_filename: bool = False) -> str | None:
        """Infer the split of a file from the innermost of its directories that names one.

        Args:
            path: A file under `root`.
            use_filename: Whether to try the file's own name before those of its directories.
        """
        names = list(self.get_parent_names(path))
        if use_filename:
            names.append(Path(path).stem)
        return next(filter(None, map(parse_split_name, reversed(names))), None)

    def find_image_by_stem(self, parent: Path, stem: str) -> Path | None:
        """Find the image in the directory `parent` that is named `stem`, with any suffix."""
        paths = self._image_paths_by_stem.get(normalize_filename(stem), ())
        return next((Path(path) for path in paths if os.path.dirname(path) == str(parent)), None)

    def resolve_image_paths(
        self, names: Sequence[str], label_path: Path, split: str | None = None
    ) -> list[Path]:
        """Resolve the image names in an annotation file to paths.

        Each name is first tried as a path relative to the annotation file. It is then searched for
        under `root`, because tools omit directories or write the paths of another machine.

        Args:
            names: The image names, as the annotation file spells them.
            label_path: The path of the annotation file.
            split: The split of the images. By default it is inferred from `label_path`.

        Returns:
            One path per name. If no file matches a name, or two match equally well, its path is
            the literal one, which does not exist.
        """
        split = split or self.infer_split(label_path, use_filename=True)
        names = [name.replace("\\", "/") for name in names]
        label_directory = str(label_path.parent)
        literal_paths = [os.path.normpath(os.path.join(label_directory, name)) for name in names]
        if all(map(os.path.isfile, literal_paths)) or not self.image_paths:
            return list(map(Path, literal_paths))
        other_splits: set[str | None] = set()
        if split and split in self._image_splits:
            other_splits = self._image_splits - {split, None}

        # Fast path: usually all names are relative to the same directory as the first one.
        first_match = self._find_best_match(names[0], label_directory, split, other_splits)
        prefix = first_match.path.removesuffix(names[0])
        prefixed_paths = [prefix + name for name in names]
        if prefix.endswith(os.sep) and set(self.image_paths).issuperset(prefixed_paths):
            return list(map(Path, prefixed_paths))

        matches = [
            _ImageMatch(math.inf, literal_path)
            if os.path.isfile(literal_path)
            else self._find_best_match(name, label_directory, split, other_splits)
            for name, literal_path in zip(names, literal_paths, strict=True)
        ]
        # A file is assigned only to the name that matches it best, so that `batch_2/a.jpg` is not
        # also used for a missing `batch_1/a.jpg`.
        max_count_by_path: dict[str, float] = {}
        for count, path in matches:
            max_count_by_path[path] = max(count, max_count_by_path.get(path, 0))
        return [
            Path(path if path and count == max_count_by_path[path] else literal_path)
            for (count, path), literal_path in zip(matches, literal_paths, strict=True)
        ]

    @cached_property
    def _file_paths(self) -> list[str]:
        return list(walk_files(self.root, included_directory=self.path))

    @cached_property
    def _image_splits(self) -> set[str | None]:
        return {self.infer_split(path) for path in self.image_paths}

    @cached_property
    def _image_paths_by_stem(self) -> dict[str, list[str]]:
        paths_by_stem = defaultdict(list)
        for path in self.image_paths:
            stem = os.path.splitext(os.path.basename(path))[0]
            paths_by_stem[normalize_filename(stem)].append(path)
        return paths_by_stem

    def _find_best_match(
        self, name: str, label_directory: str, split: str | None, other_splits: set[str | None]
    ) -> _ImageMatch:
        """Find the single image whose trailing path components match `name` best."""
        candidates = set()
        # Label Studio writes URLs such as `/data/local-files/?d=my%20photos/a.png`.
        for variant in {name, unquote(name).replace("\\", "/").replace("?d=", "/")}:
            name_parts = normalize_filename(variant).split("/")[::-1]
            filename = name_parts[0]
            stem = os.path.splitext(filename)[0] if is_image_filename(filename) else filename
            for path in self._image_paths_by_stem.get(stem, ()):
                path_parts = normalize_filename(path).split(os.sep)[::-1]
                if stem == filename:  # A name without a suffix matches any suffix.
                    path_parts[0] = stem
                count = _count_common_prefix(name_parts, path_parts)
                parent_names, path_split = self.get_parent_names(path), self.infer_split(path)
                parent_name = parent_names[-1] if parent_names else ""
                is_mask = is_label_directory_name(parent_name) or parent_name.startswith("panoptic")
                # A mask or an image of another split must match by directory too.
                min_count = 2 if is_mask or path_split in other_splits else 1
                if count >= min_count:
                    common_length = len(os.path.commonpath([label_directory, path]))
                    score = (count, path_split == split, common_length, -len(parent_names))
                    candidates.add((score, path))
        if not candidates:
            return _ImageMatch(0, "")
        best_score, best_path = max(candidates)
        is_ambiguous = sum(score == best_score for score, _ in candidates) > 1
        return _ImageMatch(0, "") if is_ambiguous else _ImageMatch(best_score[0], best_path)


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Count the leading items that two sequences have in common."""
    count = 0
    for first_item, second_item in zip(first, second, strict=False):
        if first_item != second_item:
            break
        count += 1
    return count


def _find_dataset_root(directory: Path) -> Path:
    """Return the parent of `annotations/` or of `labels/` in `labels/train/`, or `directory`."""
    if _is_label_subdirectory(directory):
        return directory.parent
    if parse_split_name(directory.name) and _is_label_subdirectory(directory.parent):
        return directory.parent.parent
    return directory


def _is_label_subdirectory(directory: Path) -> bool:
    """Test whether a directory such as `train_masks` holds the labels of its parent's images."""
    if is_annotation_tool_name(directory.name):
        has_images = any(map(is_image_filename, walk_files(directory)))
        return not has_images and _has_image_subdirectory(directory.parent)
    if not (is_generic_name(directory.name) and is_label_directory_name(directory.name)):
        return False
    return not _has_image_subdirectory(directory)


def _has_image_subdirectory(directory: Path) -> bool:
    children = directory.iterdir()
    return any(is_image_directory_name(child.name) and child.is_dir() for child in children)
