"""Identification of mask files, and matching of label files to their images by name.

A *label image* holds all instances of an image, with one ID each. An *instance mask* holds one.
"""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from keras_ese.common.files import normalize_filename
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.naming_conventions import (
    IMAGE_WORDS,
    LABEL_WORDS,
    is_image_directory_name,
    is_label_directory_name,
    tokenize_name,
)

_MASK_WORD_PATTERN = "|".join(sorted(LABEL_WORDS | {"cp_masks", "ground_truth", "instanceids"}))
_MASK_SUFFIX = re.compile(rf"(?:^|[-_. ]+)(?:{_MASK_WORD_PATTERN})(?:[-_. ]*(?P<number>\d+))?$")
_MASK_PREFIX = re.compile(rf"^(?:{_MASK_WORD_PATTERN})(?:[-_. ]+|(?=\d))")
_IMAGE_WORD_PATTERN = "|".join(sorted(IMAGE_WORDS | {"rgb", "original"}))
_IMAGE_AFFIX = re.compile(
    rf"^(?:{_IMAGE_WORD_PATTERN})(?:[-_. ]+|(?=\d)|$)|[-_. ]+(?:{_IMAGE_WORD_PATTERN})$"
)
_ROI_AFFIX = re.compile(r"[-_. ]*(?:roiset|rois?)$|^(?:roiset|rois?)[-_. ]+")
_ROLE_WORDS = IMAGE_WORDS | LABEL_WORDS


class InstanceMaskMatch(NamedTuple):
    """The image of an instance mask, and the class name in the mask's path, or `""` if none."""

    image_path: str
    class_name: str


def find_masks(directory: DatasetDirectory) -> set[str]:
    """Find the paths of the image files that are label images, instance masks or Cellpose flows.

    Directory names take precedence, so `images/face_mask.jpg` is not a mask. Filenames decide only
    if no directory is named for labels, or in a directory that has both `a.png` and `a_mask.png`.
    """
    parents_and_stems = {(os.path.dirname(path), _get_stem(path)) for path in directory.image_paths}
    mixed_directories = {
        parent
        for parent, stem in parents_and_stems
        if _has_mask_affix(stem) and (parent, _strip_mask_affix(stem)) in parents_and_stems
    }
    masks_by_directory = {
        path
        for path in directory.image_paths
        if os.path.dirname(path) not in mixed_directories
        and _is_in_label_directory(directory.get_parent_names(path))
    }
    masks_by_filename = {
        path
        for path in directory.image_paths
        if (not masks_by_directory or os.path.dirname(path) in mixed_directories)
        and _has_mask_affix(_get_stem(path))
    }
    return masks_by_directory | masks_by_filename | find_cellpose_flows(directory)


def find_cellpose_flows(directory: DatasetDirectory) -> set[str]:
    """Find the training targets `a_flows.tif` that Cellpose writes next to an image `a.*`."""
    return {
        path
        for path in directory.image_paths
        if path.endswith("_flows.tif")
        and directory.find_image_by_stem(Path(path).parent, Path(path).stem.removesuffix("_flows"))
    }


class MaskMatcher:
    """An index that finds the image of a label file by its name, and breaks ties by directory.

    Args:
        image_paths: The candidate images.
        directory: The dataset that contains the images and the label files.
    """

    def __init__(self, image_paths: list[str], directory: DatasetDirectory) -> None:
        self._directory = directory
        self._images_by_stem: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
        self._images_by_ancestor: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in image_paths:
            self._images_by_stem[_get_stem(path)].setdefault(self._tokenize_parents(path), path)
            parent_names = directory.get_parent_names(path)
            for ancestor in {parent_names, parent_names[:-1]}:
                self._images_by_ancestor[ancestor].append(path)
        # A second pass, so that an exact stem takes precedence over one without its affix.
        for path in image_paths:
            stripped_stem = _IMAGE_AFFIX.sub("", _get_stem(path))
            self._images_by_stem[stripped_stem].setdefault(self._tokenize_parents(path), path)

    def match_stem(self, stem: str, label_path: str) -> str | None:
        """Find the image named `stem` whose directories are consistent with those of `label_path`.

        Args:
            stem: A normalized filename without its suffix.
            label_path: The path of the label file.

        Returns:
            The path of the image, or `None` if no image matches or two match equally well.
        """
        image_by_tokens = self._images_by_stem.get(stem, {})
        label_tokens = self._tokenize_parents(label_path)
        if label_tokens in image_by_tokens:
            return image_by_tokens[label_tokens]
        split = self._directory.infer_split(label_path)
        distance_by_path = {
            path: len(label_tokens ^ tokens)
            for tokens, path in image_by_tokens.items()
            if split is None or self._directory.infer_split(path) in (split, None)
            # `plate1/masks` does not match `plate2/images`, but `PedMasks` matches `PNGImages`.
            if label_tokens <= tokens
            or tokens <= label_tokens
            or self._have_sibling_parents(label_path, path)
        }
        min_distance = min(distance_by_path.values(), default=0)
        nearest = [path for path, distance in distance_by_path.items() if distance == min_distance]
        return nearest[0] if len(nearest) == 1 else None

    def match_label_image(self, mask_path: str) -> str | None:
        """Find the image of a label image such as `masks/a.png`, `a_mask.png` or `mask_a.png`."""
        if self._match_parent_name(mask_path):
            return None
        stem = _get_stem(mask_path)
        image_stems = [stem]
        suffix = _MASK_SUFFIX.search(stem)
        if suffix and not suffix["number"]:
            image_stems.append(stem[: suffix.start()])
        image_stems += [_MASK_PREFIX.sub("", stem), re.sub(_MASK_WORD_PATTERN, "image", stem)]
        for image_stem in image_stems:
            if image_path := self.match_stem(image_stem, mask_path):
                return image_path
        return None

    def match_instance_mask(self, mask_path: str) -> InstanceMaskMatch | None:
        """Find the image and the class name of an instance mask.

        The supported layouts are `masks/a/1.png`, `masks/a_1.png`, `masks/a_leaf_1.png`, and any
        mask in `a/masks/` if `a/` or `a/images/` has exactly one image.
        """
        if match := self._match_parent_name(mask_path):
            return match
        stem = _get_stem(mask_path)
        for separator in reversed(list(re.finditer(r"[-_. ]", stem))):
            if image_path := self.match_stem(stem[: separator.start()], mask_path):
                remainder = stem[separator.end() :].replace("_", " ")
                class_text = re.sub(rf"\b(?:{_MASK_WORD_PATTERN})\b|\d+$", "", remainder)
                return InstanceMaskMatch(image_path, "_".join(class_text.strip("-. ").split()))
        grandparent = self._directory.get_parent_names(mask_path)[:-1]
        image_paths = self._images_by_ancestor.get(grandparent, ())
        return InstanceMaskMatch(image_paths[0], "") if len(image_paths) == 1 else None

    def _match_parent_name(self, mask_path: str) -> InstanceMaskMatch | None:
        """Match the layouts `masks/<image>/1.png` and `masks/<image>/<class>/1.png`."""
        names = self._directory.get_parent_names(mask_path)
        label_indices = [index for index, name in enumerate(names) if is_label_directory_name(name)]
        if not label_indices:
            return None
        for index in range(label_indices[0] + 1, len(names)):
            if image_path := self.match_stem(normalize_filename(names[index]), mask_path):
                class_name = names[index + 1] if index + 1 < len(names) else ""
                return InstanceMaskMatch(image_path, class_name)
        return None

    def _tokenize_parents(self, path: str) -> frozenset[str]:
        """Collect the words of a file's directories with their positions, except role words."""
        return frozenset(
            f"{word} {position}"
            for name in self._directory.get_parent_names(path)
            for position, word in enumerate(
                word for word in tokenize_name(name) if word not in _ROLE_WORDS
            )
        )

    def _have_sibling_parents(self, label_path: str, image_path: str) -> bool:
        """Test whether two files are in sibling directories that do not differ by a number."""
        label_parents = self._directory.get_parent_names(label_path)
        image_parents = self._directory.get_parent_names(image_path)
        differing_tokens = self._tokenize_parents(label_path) ^ self._tokenize_parents(image_path)
        differ_by_number = any(token[0].isdigit() for token in differing_tokens)
        return label_parents[:-1] == image_parents[:-1] and not differ_by_number


def match_label_files(paths: list[Path], directory: DatasetDirectory) -> list[LabelFile]:
    """Match files such as `a.geojson`, `a.tif.geojson` or `a_RoiSet.zip` to their images.

    Returns:
        No files if none has an image. Otherwise all files, of which an unmatched one has the
        nonexistent image path `<stem>.*`.
    """
    if not paths:
        return []
    matcher = MaskMatcher(sorted(set(directory.image_paths) - find_masks(directory)), directory)
    matches = []
    for path in paths:
        stem = _get_stem(str(path))
        stems = (stem, _ROI_AFFIX.sub("", stem), _strip_mask_affix(stem), _get_stem(stem))
        match = next(filter(None, (matcher.match_stem(name, str(path)) for name in stems)), None)
        if not match and not _ROI_AFFIX.sub("", stem):
            # ImageJ's default name, `RoiSet.zip`, labels the only image of its directory.
            siblings = [
                image for image in directory.image_paths if Path(image).parent == path.parent
            ]
            match = siblings[0] if len(siblings) == 1 else None
        matches.append(match)
    if not any(matches):
        return []
    return [
        LabelFile(path, directory.infer_split(path), Path(match or path.with_suffix(".*")))
        for path, match in zip(paths, matches, strict=True)
    ]


def _get_stem(path: str) -> str:
    """Return the normalized filename without its suffix, which may be `.ome.tif`."""
    return normalize_filename(os.path.splitext(os.path.basename(path))[0]).removesuffix(".ome")


def _strip_mask_affix(stem: str) -> str:
    """Remove a suffix such as `_mask`, or else a prefix such as `mask_`."""
    return _MASK_SUFFIX.sub("", stem) if _MASK_SUFFIX.search(stem) else _MASK_PREFIX.sub("", stem)


def _has_mask_affix(stem: str) -> bool:
    return _strip_mask_affix(stem) != stem


def _is_in_label_directory(parent_names: tuple[str, ...]) -> bool:
    """Test whether the innermost directory that is named for images or labels is for labels."""
    for name in reversed(parent_names):
        if is_label_directory_name(name):
            return True
        if is_image_directory_name(name):
            return False
    return False
