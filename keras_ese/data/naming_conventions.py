"""Inference of the split and the role of a file or directory from its name."""

import re
from functools import lru_cache

from keras_ese.common.files import normalize_filename

IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "raw", "photos", "frames", "input", "inputs"}
)
LABEL_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "lbl", "gt", "groundtruth", "truth"}
    | {"annotation", "annotations", "ann", "anno", "annot", "instance", "instances", "inst"}
    | {"seg", "segs", "segmentation", "segmentations"}
)
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
_STOP_WORDS = IMAGE_WORDS | LABEL_WORDS | {"set", "data", "dataset", "split", "coco", "json", "dev"}


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Split a name into lowercase words and numbers: `PedMasks_2017` into `ped, masks, 2017`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", normalize_filename(spaced_name)))


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Parse the split from a name such as `valid`, `train2017` or `leaves_test_images`.

    Only the last word that is not a stop word counts, so `test_tubes` is not a split.

    Returns:
        `"train"`, `"val"`, `"test"` or `"trainval"`, or `None` if `name` is not a split.
    """
    words = [word for word in tokenize_name(name) if word.isalpha() and word not in _STOP_WORDS]
    return _SPLIT_BY_WORD.get(words[-1]) if words else None


def is_label_directory_name(name: str) -> bool:
    """Test whether `name` denotes labels, as `masks`, `train_labels` and `PedMasks` do."""
    words = [word for word in tokenize_name(name) if word.isalpha() and word not in _SPLIT_BY_WORD]
    if not words:
        return False
    return words[-1] in LABEL_WORDS or (words[0] in LABEL_WORDS and len(words) <= 2)


def is_image_directory_name(name: str) -> bool:
    """Test whether `name` denotes input images, as `images` and `JPEGImages` do."""
    return not IMAGE_WORDS.isdisjoint(tokenize_name(name)) and not is_label_directory_name(name)


def is_ignore_class_name(name: str) -> bool:
    """Test whether `name` denotes ignore regions, as `__ignore__` and `Ignore*` do."""
    words = [word for word in tokenize_name(name) if word not in LABEL_WORDS]
    return bool(re.fullmatch(r"(ignored?|dontcare)(regions?|areas?)?", "".join(words)))


def is_annotation_tool_name(name: str) -> bool:
    """Test whether `name` denotes per-image annotation files, as `labelme` and `json` do."""
    words = set(tokenize_name(name)) - LABEL_WORDS
    return bool(words) and words <= {"labelme", "isat", "json", "jsons", "geojson", "roi", "rois"}


def is_generic_name(name: str) -> bool:
    """Test whether `name` has only stop words and split names, as `train_masks` does."""
    return all(word in _STOP_WORDS or word in _SPLIT_BY_WORD for word in tokenize_name(name))
