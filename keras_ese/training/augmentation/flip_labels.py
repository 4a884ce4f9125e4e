"""The mapping of class labels under a horizontal flip."""

import re
from collections.abc import Sequence

import numpy as np

from keras_ese.common.validation import validate_choice

# Matches "left" or "right" as a whole word: left_door and frontLeftDoor, but not cleft or bright.
_DIRECTION_PATTERN = re.compile(r"(?:(?<![A-Za-z])(?:left|right|LEFT|RIGHT)|Left|Right)(?![a-z])")
_OPPOSITE_DIRECTIONS = {"left": "right", "right": "left"}


def compute_flipped_labels(
    class_names: Sequence[str], pairs: Sequence[tuple[str, str]] | None
) -> np.ndarray:
    """Compute the label that each class has after a horizontal flip.

    Classes whose names differ only in "left" and "right" are swapped automatically.

    Args:
        class_names: The name of each class, in label order.
        pairs: Additional pairs of class names that a flip swaps.

    Returns:
        An integer array of shape `(class_count,)`. The value is -1 for a class whose name contains
        "left" or "right" and that has no counterpart.

    Raises:
        ConfigError: If a name in `pairs` is not in `class_names`.
    """
    flipped_labels = np.arange(len(class_names))
    lowercase_names = [name.lower() for name in class_names]
    for label, name in enumerate(class_names):
        if _DIRECTION_PATTERN.search(name):
            flipped_name = _swap_directions(name).lower()
            has_counterpart = flipped_name in lowercase_names
            flipped_labels[label] = lowercase_names.index(flipped_name) if has_counterpart else -1
    for pair in pairs or ():
        for name in pair:
            validate_choice("class", name, class_names)
        first, second = (class_names.index(name) for name in pair)
        flipped_labels[[first, second]] = second, first
    return flipped_labels


def _swap_directions(name: str) -> str:
    return _DIRECTION_PATTERN.sub(lambda match: _OPPOSITE_DIRECTIONS[match[0].lower()], name)
