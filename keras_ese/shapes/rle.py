"""COCO run-length encoding (RLE), without allocating a mask at the size of its image.

Runs are in column-major order, and alternate between background and foreground, starting with
background.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.shapes.geometry import compute_ragged_indices
from keras_ese.shapes.masks import Rle


def decode_run_lengths(rle: Rle) -> np.ndarray:
    """Decompress an RLE mask to an array of run lengths.

    Raises:
        ValueError: If a run length is negative, or their sum is not the mask's pixel count.
    """
    codes = np.frombuffer(rle["counts"], np.uint8).astype(np.int64) - 48
    # Each character holds 5 bits of a number, least significant first. Bit 5 is the continuation
    # flag, and bit 4 of a number's last character is the sign.
    last_indices = np.flatnonzero((codes & 32) == 0)
    digit_counts = np.diff(last_indices, prepend=-1)
    _, digit_indices = compute_ragged_indices(digit_counts)
    digit_values = (codes[: len(digit_indices)] & 31) << (5 * digit_indices)
    run_lengths = np.add.reduceat(digit_values, last_indices - digit_counts + 1)
    sign_bits = (codes[last_indices] >> 4) & 1
    run_lengths -= sign_bits << (5 * digit_counts)
    # From index 3, each length is stored as its difference from the length two positions earlier.
    run_lengths[1::2] = run_lengths[1::2].cumsum()
    run_lengths[2::2] = run_lengths[2::2].cumsum()
    if run_lengths.sum() != np.prod(rle["size"]) or run_lengths.min() < 0:
        raise ValueError(
            f"the RLE runs must be non-negative and sum to the area of size={rle['size']}"
        )
    return run_lengths


def decode_cropped_mask(rle: Rle) -> tuple[np.ndarray, np.ndarray]:
    """Decode the part of an RLE mask that is inside its bounding box.

    Returns:
        The Boolean crop, and the `(x, y)` of its top left corner in the image. An empty mask is
        decoded as one background pixel at `(0, 0)`.
    """
    run_lengths = decode_run_lengths(rle)
    run_indices, run_offsets = compute_ragged_indices(run_lengths[1::2])
    if not len(run_indices):
        return np.zeros((1, 1), bool), np.zeros(2, np.int64)
    run_starts = run_lengths.cumsum()[::2]
    x, y = np.divmod(run_starts[run_indices] + run_offsets, rle["size"][0])
    left, top = x[0], y.min()
    mask = np.zeros((y.max() - top + 1, x[-1] - left + 1), bool)
    mask[y - top, x - left] = True
    return mask, np.array([left, top])


def encode_run_lengths(run_lengths: Sequence[int] | np.ndarray, height: int, width: int) -> Rle:
    """Compress the run lengths of a mask of `height` by `width` pixels."""
    return coco_mask.frPyObjects({"size": [height, width], "counts": run_lengths}, height, width)


def encode_cropped_mask(mask: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """Encode a crop as an RLE mask of the whole image, discarding pixels outside the image.

    Args:
        mask: The crop, as a 2D array whose nonzero values are foreground.
        left: The image column of the crop's first column.
        top: The image row of the crop's first row.
        height: The height of the image.
        width: The width of the image.
    """
    x, y = np.nonzero(mask.T)
    x, y = x + left, y + top
    pixel_indices = (x * height + y)[(x >= 0) & (x < width) & (y >= 0) & (y < height)]
    starts = pixel_indices[np.diff(pixel_indices, prepend=-2) != 1]
    stops = pixel_indices[np.diff(pixel_indices, append=-2) != 1] + 1
    return _encode_foreground_runs(starts, stops, height, width)


def encode_label_image(labels: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Encode every object of a label image, in one pass over the pixels.

    Args:
        labels: Integer ids of shape `(height, width)`, where 0 is the background.

    Yields:
        Each nonzero id, in ascending order, and its RLE mask.
    """
    pixels = labels.ravel(order="F")
    boundaries = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1, [len(pixels)]])
    run_ids = pixels[boundaries[:-1]]
    order = np.argsort(run_ids, kind="stable")
    object_ids, first_indices = np.unique(run_ids[order], return_index=True)
    for object_id, run_indices in zip(object_ids, np.split(order, first_indices[1:]), strict=True):
        if object_id:
            starts, stops = boundaries[run_indices], boundaries[run_indices + 1]
            yield int(object_id), _encode_foreground_runs(starts, stops, *labels.shape)


def _encode_foreground_runs(starts: np.ndarray, stops: np.ndarray, height: int, width: int) -> Rle:
    boundaries = np.zeros(2 * len(starts) + 2, np.int64)
    boundaries[1:-1:2] = starts
    boundaries[2:-1:2] = stops
    boundaries[-1] = height * width
    run_lengths = np.diff(boundaries).tolist()
    return encode_run_lengths(run_lengths if run_lengths[-1] else run_lengths[:-1], height, width)
