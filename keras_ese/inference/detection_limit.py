"""Inference on images that have more objects than one pass of the inference graph returns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from keras_ese.errors import ModelError
from keras_ese.inference.model_info import DETECTION_AREA, ModelInfo
from keras_ese.inference.tiling import Columns, run_tiled

# The graph filters detections after it has applied the limit, so a truncated result can have
# fewer rows than the limit. A result with this fraction of the limit is considered truncated.
_TRUNCATED_FRACTION = 0.5
# Early in training, `info.min_score` can be so low that false positives fill the limit of any tile.
# Detections below this score are not counted.
_MIN_COUNTED_SCORE = 0.25
# In pixels of the network input.
_TILE_SIZES = (256, 128, 64)


def is_near_limit(detections: Columns, info: ModelInfo, image_size: tuple[int, ...]) -> bool:
    """Test whether `info.max_detections` may have removed objects that reach `info.min_score`."""
    return _compute_limit_fraction(detections, info, image_size) >= _TRUNCATED_FRACTION


def run_below_limit(
    run: Callable[[np.ndarray], Columns], pixels: np.ndarray, info: ModelInfo, truncated: Columns
) -> Columns:
    """Run inference on successively smaller tiles, until no tile is near the detection limit.

    Args:
        run: The inference function, which receives one tile.
        pixels: The image, of shape `(height, width, channels)`.
        info: The model's metadata.
        truncated: The result of `run(pixels)`, whose largest box determines the tiles' overlap.

    Returns:
        The detections, in the coordinates of `pixels`, sorted by descending score.

    Raises:
        ModelError: If a tile of the smallest size reaches the limit.
    """
    resize_factor = info.scaling.compute_resize_factor(*pixels.shape[:2])
    boxes = truncated["boxes"][truncated["scores"] >= info.min_score]
    tiling_info = replace(
        info,
        scaling=replace(info.scaling, long_side=None, scale=resize_factor),
        largest_object=int((boxes[:, 2:] - boxes[:, :2]).max() * resize_factor),
    )
    limit_fractions = []

    def run_tile(tile: np.ndarray) -> Columns:
        if info.scaling.long_side:  # Padding to the image's size preserves the resize factor.
            padding = [(0, length) for length in np.subtract(pixels.shape, tile.shape)]
            padded_tile = np.pad(tile, padding, constant_values=tile.min())
            detections = run(padded_tile)
            limit_fractions.append(_compute_limit_fraction(detections, info, pixels.shape[:2]))
            is_inside = (detections["centers"] < tile.shape[1::-1]).all(axis=1)
            return {name: values[is_inside] for name, values in detections.items()}
        detections = run(tile)
        limit_fractions.append(_compute_limit_fraction(detections, info, tile.shape[:2]))
        return detections

    for tile_size in _TILE_SIZES:
        limit_fractions.clear()
        detections = run_tiled(run_tile, pixels, tiling_info, tile_size)
        if max(limit_fractions) < _TRUNCATED_FRACTION:
            break
    if max(limit_fractions) >= 1:
        raise ModelError(
            f"Even a tile of {_TILE_SIZES[-1]} pixels reaches this model's limit of "
            f"max_detections={info.max_detections}, so objects would be missing. Use a model with "
            "a higher `max_detections`, or a new export of one with detector='peaks'."
        )
    return detections


def _compute_limit_fraction(
    detections: Columns, info: ModelInfo, image_size: tuple[int, ...]
) -> float:
    """Compute the number of detections that are confident, divided by the limit."""
    if info.max_detections is None:
        return 0
    area = np.prod(image_size) * info.scaling.compute_resize_factor(*image_size) ** 2
    limit = int(info.max_detections * max(area / DETECTION_AREA, 1))
    return float((detections["scores"] >= max(info.min_score, _MIN_COUNTED_SCORE)).sum() / limit)
