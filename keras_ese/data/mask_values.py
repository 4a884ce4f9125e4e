"""Interpretation of the pixel values of label images: IDs, binary masks, color codes and blends."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from keras_ese.data.region_operations import split_connected_components
from keras_ese.errors import DataError, ImageError
from keras_ese.imaging.decoding import read_label_image
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.rle import encode_cropped_mask, encode_label_image

type MaskByValue = dict[int, Rle]

# A dot product with these weights packs an RGB color into one integer.
RGB_PACKING_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)

_MIN_JPEG_THRESHOLD = 16
_MAX_STRAY_PIXEL_COUNT = 8
# A label image with more values than this holds IDs, so it is not searched for stray values.
_MAX_BINARY_VALUE_COUNT = 16
# A region under this fraction of the area of the largest one is no evidence of an object.
_MIN_RELATIVE_AREA = 0.1
# Four colors suffice to distinguish adjacent objects.
_MAX_COLOR_CODE_COUNT = 4
_MAX_SAMPLED_MASK_COUNT = 32
_MAX_BORDER_WIDTH_PIXELS = 20
_MAX_BLEND_DISTANCE_PIXELS = 5


def encode_mask_values(instance_ids: np.ndarray) -> tuple[MaskByValue, Rle | None]:
    """Encode the mask of each positive value, and the ignore region of negative values, if any."""
    if instance_ids.dtype.kind == "u" or instance_ids.min() >= 0:
        return dict(encode_label_image(instance_ids)), None
    ignore_region = encode_cropped_mask(instance_ids < 0, 0, 0, *instance_ids.shape)
    return dict(encode_label_image(instance_ids.clip(0))), ignore_region


def separate_instances(label_images: Sequence[MaskByValue]) -> list[MaskByValue]:
    """Convert the mask of each pixel value to the mask of each instance, for a whole dataset.

    A value is an instance ID unless the dataset uses each value for many objects, as binary and
    color-coded masks do. In that case each connected component of a value is an instance.
    """
    significant_masks = list(map(_remove_stray_values, label_images))
    has_shared_values = _has_shared_values(significant_masks)
    return [
        _split_values(masks, significant)
        if has_shared_values or significant.keys() == {255}
        else masks
        for masks, significant in zip(label_images, significant_masks, strict=True)
    ]


def _remove_stray_values(masks: MaskByValue) -> MaskByValue:
    """Remove the values that cover only a few pixels, and far fewer than another value does."""
    if len(masks) > _MAX_BINARY_VALUE_COUNT:
        return masks
    areas = [int(coco_mask.area(rle)) for rle in masks.values()]
    max_stray_area = min(_MAX_STRAY_PIXEL_COUNT, _MIN_RELATIVE_AREA * max(areas, default=0))
    return dict(compress(masks.items(), (area > max_stray_area for area in areas)))


def _has_shared_values(label_images: Sequence[MaskByValue]) -> bool:
    """Test whether values mark several objects each, rather than the pieces of one object."""
    value_counts = [len(masks) for masks in label_images if masks]
    if max(value_counts, default=0) <= 1:
        return True
    if np.median(value_counts) > _MAX_COLOR_CODE_COUNT:
        return False
    component_counts = []
    for masks in label_images[:: 1 + len(label_images) // _MAX_SAMPLED_MASK_COUNT]:
        for rle in masks.values():
            areas = np.array(list(map(coco_mask.area, split_connected_components(rle))))
            component_counts.append(int((areas >= _MIN_RELATIVE_AREA * areas.max()).sum()))
    # Occlusion divides a minority of objects, and seldom into more than two large pieces.
    return max(component_counts, default=0) > 2 and float(np.mean(component_counts)) > 1.5


def _split_values(masks: MaskByValue, significant: MaskByValue) -> MaskByValue:
    """Split each value into components. In a binary mask, a stray pixel joins its neighbors."""
    if len(significant) == 1 < len(masks):
        (foreground,) = significant.values()
        components = [
            component
            for component in split_connected_components(coco_mask.merge(list(masks.values())))
            if coco_mask.area(coco_mask.merge([component, foreground], intersect=True))
        ]
    else:
        components = [
            component
            for rle in significant.values()
            for component in split_connected_components(rle)
        ]
    return dict(enumerate(components, 1))


def convert_to_instance_ids(label_image: np.ndarray, source: Path | str) -> np.ndarray:
    """Validate a label image, and convert it to integers.

    Args:
        label_image: A `(height, width)` Boolean or numeric array. Negative values, which
            conventionally mark unlabeled pixels, are preserved.
        source: The path or description of the array, for error messages.

    Returns:
        A `(height, width)` integer array in which the background is 0.

    Raises:
        ImageError: If `label_image` has another shape or dtype, or has fractional values.
    """
    if label_image.ndim != 2 or label_image.dtype.kind not in "buif":
        raise ImageError(
            "a label image must be a numeric array of shape (height, width). "
            f"Received: shape={label_image.shape}, dtype={label_image.dtype}.",
            source,
        )
    if label_image.dtype.kind == "f" and not (label_image == np.rint(label_image)).all():
        raise ImageError(
            "a label image must contain whole numbers, but this one has fractional values.", source
        )
    if label_image.dtype == bool:
        return (label_image != 0).astype(np.uint8)
    return label_image if label_image.dtype.kind == "u" else label_image.astype(np.int64)


def read_instance_ids(path: Path, page: int | None) -> np.ndarray:
    """Read a mask file as a `(height, width)` integer array in which the background is 0."""
    pixels = read_label_image(path, page)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        # Lossy compression does not preserve IDs, so the mask is binarized.
        return (pixels.max(axis=-1) > max(pixels.max() // 2, _MIN_JPEG_THRESHOLD)).view(np.uint8)
    channels_differ = (pixels != pixels[..., :1]).any()
    if channels_differ and pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        colors = pixels @ RGB_PACKING_WEIGHTS
        if colors.all():
            # There is no black, so the most frequent color is the background.
            unique_colors, pixel_counts = np.unique(colors, return_counts=True)
            colors[colors == unique_colors[pixel_counts.argmax()]] = 0
        return _remove_color_blends(colors, pixels, path)
    if channels_differ and pixels.dtype.kind != "f":
        raise ImageError(
            "a label image must have one channel or be 8-bit RGB. "
            f"Received: {pixels.shape[2]} channels of {pixels.dtype}.",
            path,
        )
    instance_ids = convert_to_instance_ids(pixels[..., 0], path)
    if instance_ids.dtype == np.uint8 and instance_ids.max() == 255:
        return _remove_edge_artifacts(instance_ids)
    return instance_ids


def _remove_edge_artifacts(ids: np.ndarray) -> np.ndarray:
    """Remove values that are not instances: antialiasing grays, or a VOC-style border of 255."""
    is_intermediate = ((ids > 0) & (ids < 255)).view(np.uint8)
    if np.count_nonzero(is_intermediate) <= _MAX_STRAY_PIXEL_COUNT:
        return ids
    # Antialiasing produces many gray values that almost never form uniform areas.
    is_uniform = cv2.morphologyEx(ids, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) == 0
    uniform_count = (is_uniform & is_intermediate).sum()
    if len(np.unique(ids)) > 8 and uniform_count < 0.05 * is_intermediate.sum():
        return (ids > 127).view(np.uint8)
    neighbor_ids = ids[cv2.dilate(is_intermediate, np.ones((3, 3), np.uint8)) > is_intermediate]
    # If the IDs are scaled for visibility, such as 85, 170 and 255, then 255 is an instance.
    has_border = ids[is_intermediate > 0].max() < 127 and (neighbor_ids == 255).mean() > 0.5
    # A border is thin, so a much larger area of 255 is the foreground of a binary mask.
    is_thin = np.count_nonzero(ids == 255) < _MAX_BORDER_WIDTH_PIXELS * len(neighbor_ids)
    return ids * is_intermediate if has_border and is_thin else ids


def _remove_color_blends(colors: np.ndarray, pixels: np.ndarray, path: Path) -> np.ndarray:
    """Assign the blended colors that interpolation leaves at edges to an object or the background.

    Args:
        colors: `(height, width)` packed colors, in which the background is 0.
        pixels: The `(height, width, 3)` RGB image.
        path: The path of the image, for error messages.

    Raises:
        DataError: If blends exist that are not next to any region of uniform color.
    """
    kernel = np.ones((3, 3), np.uint8)
    # float32 represents 24-bit integers exactly, and OpenCV's morphology does not accept int32.
    is_uniform = cv2.morphologyEx(colors.astype(np.float32), cv2.MORPH_GRADIENT, kernel) == 0
    is_foreground = colors > 0
    object_colors = np.unique(colors[is_uniform & is_foreground])
    is_blend = is_foreground & ~np.isin(colors, object_colors)
    if not 0 < len(object_colors) < len(np.unique(colors[is_blend])) or is_foreground.all():
        return colors
    from scipy.ndimage import distance_transform_edt
    from skimage.measure import label

    # A blend can equal the color of another object, but is not connected to a uniform area of it.
    component_ids = label(colors)
    is_blend = is_foreground & ~np.isin(component_ids, component_ids[is_uniform])
    distances, indices = distance_transform_edt(is_blend | ~is_foreground, return_indices=True)
    is_adjacent = distances[is_blend] <= _MAX_BLEND_DISTANCE_PIXELS
    if is_adjacent.mean() < 0.5:
        return colors  # These are thin objects, not edges.
    if not is_adjacent.all():
        raise DataError(
            f"{path}: interpolation has blended the colors, and some objects have no uniform "
            "color left. Resize the original mask with nearest-neighbour interpolation."
        )
    nearest = tuple(indices[:, is_blend])
    blends = pixels[is_blend].astype(np.float32)
    object_errors = np.linalg.norm(blends - pixels[nearest], axis=1)
    background_errors = np.linalg.norm(blends - pixels[~is_foreground][0], axis=1)
    is_exterior = distance_transform_edt(is_foreground)[is_blend] <= _MAX_BLEND_DISTANCE_PIXELS
    is_background = is_exterior & (background_errors < object_errors)
    colors[is_blend] = np.where(is_background, 0, colors[nearest])
    return colors
