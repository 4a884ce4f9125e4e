"""Copy-paste augmentation: instances from other images are pasted on the background of a crop."""

from typing import NamedTuple

import cv2
import numpy as np

from keras_ese.shapes.geometry import Polygons
from keras_ese.training.augmentation.transforms import Augmenter
from keras_ese.training.sample_cache import ResizedSample

_MAX_PLACEMENT_ATTEMPTS = 12
# The number of fractional bits in the fixed-point coordinates that `cv2.fillPoly` receives.
_SUBPIXEL_BITS = 4


class Crop(NamedTuple):
    """A square training image and its annotations, in crop coordinates.

    Attributes:
        pixels: Normalized float32 array of shape `(crop_size, crop_size, channels)`.
        outlines: One polygon per instance, not yet clipped to the crop.
        labels: Integer array of shape `(instance_count,)`.
        crowd_regions: One `(point_count, 2)` polygon per region that the loss ignores.
    """

    pixels: np.ndarray
    outlines: Polygons
    labels: np.ndarray
    crowd_regions: list[np.ndarray]


def paste_instance(
    crop: Crop,
    augmenter: Augmenter,
    sample: ResizedSample,
    transform: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> Crop:
    """Paste a random instance of `sample` at a position where it occludes no annotation.

    Args:
        crop: The destination. Its `pixels` are modified in place.
        augmenter: Renders the pixels of the instance.
        sample: The source image and its instances.
        transform: Affine matrix of shape `(2, 3)` from `sample` to crop coordinates. Only instances
            that it maps into the crop are candidates.
        labels: The label of each instance of `sample` under `transform`.
        rng: The source of randomness.

    Returns:
        `crop` with one more instance, or unchanged if there is no candidate or no free position.
    """
    crop_size = augmenter.crop_size
    candidates, instance_indices = sample.outlines.transform(transform).clip(crop_size, crop_size)
    if not len(instance_indices):
        return crop
    selected = rng.integers(len(instance_indices), size=1)
    outline = candidates.take(selected).points.clip(0, crop_size)
    origin = np.floor(outline.min(axis=0))
    outline = outline - origin
    width, height = np.maximum(np.ceil(outline.max(axis=0)), 1).astype(int)
    mask = _rasterize_union([outline], width, height)
    occupied = _rasterize_union([*crop.outlines, *crop.crowd_regions], crop_size, crop_size)
    position_limits = (crop_size - width + 1, crop_size - height + 1)
    for left, top in rng.integers(0, position_limits, (_MAX_PLACEMENT_ATTEMPTS, 2)):
        region = np.s_[top : top + height, left : left + width]
        if (occupied[region] & mask).any():
            continue
        patch_transform = np.column_stack([transform[:, :2], transform[:, 2] - origin])
        patch = augmenter.render_crop(sample, patch_transform, rng, (width, height))
        alpha = cv2.blur(mask.astype(np.float32), (3, 3))
        blended = cv2.blendLinear(patch, crop.pixels[region], alpha, 1 - alpha)
        crop.pixels[region] = blended.reshape(patch.shape)
        return crop._replace(
            outlines=Polygons.from_arrays([*crop.outlines, np.add(outline, (left, top))]),
            labels=np.append(crop.labels, labels[instance_indices[selected]]),
        )
    return crop


def _rasterize_union(outlines: list[np.ndarray], width: int, height: int) -> np.ndarray:
    mask = np.zeros((height, width), np.uint8)
    for outline in outlines:
        fixed_point = np.rint((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(mask, [fixed_point], 1, shift=_SUBPIXEL_BITS)
    return mask
