"""The reconstruction of ground-truth masks by a codec: an upper bound on a model's mask IoU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.data import Dataset, Sample
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.masks import Rle, rasterize_polygons
from keras_ese.shapes.pieces import merge_pieces
from keras_ese.shapes.regions import region_to_polygons, region_to_rle

# Reconstruction quality is estimated from at most this many instances of a dataset.
MAX_EVALUATED_SHAPES = 2000


class GroundTruthShape(NamedTuple):
    """One annotated instance.

    Attributes:
        sample: The image that contains it.
        row: Its index in the sample.
        outline: The `(points, 2)` polygon that a codec encodes, with all pieces merged.
        rle: Its exact mask, including holes and separate pieces.
    """

    sample: Sample
    row: int
    outline: np.ndarray
    rle: Rle


def sample_ground_truth_shapes(
    dataset: Dataset, max_count: int | None = None, min_area: int = 1
) -> list[GroundTruthShape]:
    """Collect the instances of a dataset, except for crowd regions.

    Args:
        dataset: The annotations. The images are not read.
        max_count: If there are more instances, this many are taken at evenly spaced indices.
        min_area: Of those, the ones with fewer pixels are omitted.
    """
    entries = [
        (sample, row) for sample in dataset for row in np.flatnonzero(~sample.crowd).tolist()
    ]
    if max_count is not None and len(entries) > max_count:
        indices = np.linspace(0, len(entries) - 1, max_count, dtype=int)
        entries = [entries[index] for index in indices]
    shapes = []
    for sample, row in entries:
        region = sample.regions[row]
        rle = region_to_rle(region, sample.height, sample.width)
        if coco_mask.area(rle) >= min_area:
            pieces = region_to_polygons(region, sample.height, sample.width)
            shapes.append(GroundTruthShape(sample, row, merge_pieces(pieces)[0], rle))
    return shapes


def reconstruct_cross_validated(
    shapes: Sequence[GroundTruthShape], **codec_options: Any
) -> list[np.ndarray]:
    """Encode and decode each half of `shapes` with a codec that is fitted on the other half.

    Args:
        shapes: At least one shape. A single shape is reconstructed by a codec fitted on itself.
        **codec_options: Keyword arguments of `Codec.fit`.

    Returns:
        The `(points, 2)` reconstructed outline of each shape.
    """
    outlines = [shape.outline for shape in shapes]
    split_index = len(outlines) // 2
    folds = [outlines[:split_index], outlines[split_index:]] if split_index else [outlines]
    reconstructions: list[np.ndarray] = []
    for test_fold, train_fold in zip(folds, reversed(folds), strict=True):
        codec = Codec.fit(train_fold, **codec_options)
        reconstructions.extend(codec.decode(*codec.encode(test_fold)))
    return reconstructions


def compute_mask_ious(
    shapes: Sequence[GroundTruthShape], outlines: Sequence[np.ndarray]
) -> np.ndarray:
    """Compute the IoU of each `(points, 2)` outline with the exact mask of its shape."""
    return np.array(
        [
            coco_mask.iou(rasterize_polygons([outline], *shape.rle["size"]), [shape.rle], [0])[0, 0]
            for shape, outline in zip(shapes, outlines, strict=True)
        ]
    )
