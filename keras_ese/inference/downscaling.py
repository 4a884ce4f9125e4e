"""Downscaling of large images, so that the runtime does not copy and convert every pixel."""

from collections.abc import Callable

import cv2
import numpy as np

from keras_ese.inference.tiling import Columns

# A block of this many rows fits in the CPU cache.
_ROWS_PER_BLOCK = 16


def run_downscaled(
    run: Callable[[np.ndarray], Columns], pixels: np.ndarray, long_side: int
) -> Columns:
    """Run inference on an image that is resized exactly as the inference graph would resize it.

    Args:
        run: The inference function, which receives the resized float32 image.
        pixels: The image, of shape `(height, width, channels)`.
        long_side: The longer side of the resized image, in pixels. It must not upscale the image.

    Returns:
        The detections, in the coordinates of `pixels`.
    """
    original_size = np.array(pixels.shape[:2], np.float32)
    resized_size = (original_size / original_size.max() * long_side + 0.5).astype(np.int32)
    resized_size = np.maximum(resized_size, 1)
    detections = run(_downscale_bilinear(pixels, *resized_size.tolist()))
    xy_factors = (original_size / resized_size.astype(np.float32))[::-1]
    rescaled = {name: detections[name] * xy_factors for name in ("polygons", "centers", "scales")}
    return detections | rescaled | {"boxes": detections["boxes"] * np.tile(xy_factors, 2)}


def _downscale_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize without rounding, as the inference graph does, reading only the sampled rows."""
    source_y = (np.arange(height) + 0.5) * (len(pixels) / height) - 0.5
    upper_rows = source_y.astype(int)
    lower_rows = np.minimum(upper_rows + 1, len(pixels) - 1)
    resized = np.empty((height, width, pixels.shape[2]), np.float32)
    for start in range(0, height, _ROWS_PER_BLOCK):
        block = slice(start, start + _ROWS_PER_BLOCK)
        upper, lower = (
            cv2.resize(pixels[rows].astype(np.float32), (width, len(rows))).reshape(len(rows), -1)
            for rows in (upper_rows[block], lower_rows[block])
        )
        weights = (source_y - upper_rows)[block, None].astype(np.float32)
        resized[block] = (upper + (lower - upper) * weights).reshape(len(upper), width, -1)
    return resized
