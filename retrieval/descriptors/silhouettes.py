"""Conversion of silhouette images to masks, and of masks to outlines."""

from contextlib import suppress
from os import PathLike

import numpy as np

from keras_ese.errors import ImageError, ShapeError
from keras_ese.imaging.decoding import ImageSource, read_image
from keras_ese.shapes.masks import trace_mask
from keras_ese.shapes.pieces import merge_pieces

# The minimum difference between the median foreground and background intensities, as a fraction of
# the intensity range. Photographs have a lower contrast.
_MIN_CONTRAST = 0.75


def outline_of(mask: np.ndarray) -> np.ndarray:
    """Trace a binary mask as one polygon.

    Holes and very small components are dropped, and the other components are merged.

    Args:
        mask: A Boolean array of shape `(height, width)`.

    Returns:
        The `x, y` vertices in pixels, of shape `(point_count, 2)`.

    Raises:
        ShapeError: If `mask` is not two-dimensional, or has no foreground pixel.

    Example:
        ```python
        matches = index.search(outline_of(label_image == 3))
        ```
    """
    mask = np.asarray(mask)
    if mask.ndim != 2:
        raise ShapeError(
            f"`mask` must have shape (height, width). Received: mask.shape={mask.shape}."
        )
    if not mask.any():
        raise ShapeError("`mask` is empty. It must have at least one foreground pixel.")
    return merge_traced_pieces(trace_mask(mask))


def merge_traced_pieces(pieces: list[np.ndarray]) -> np.ndarray:
    """Merge the polygons of one object into one, and smooth the staircases of traced pixels.

    Args:
        pieces: One or more polygons of shape `(point_count, 2)`, in pixels.

    Returns:
        A polygon of shape `(point_count, 2)`.
    """
    return merge_pieces([_smooth_staircase(piece) for piece in pieces])[0]


def _smooth_staircase(vertices: np.ndarray) -> np.ndarray:
    """Cut the corners of one-pixel steps, which would distort the features of a small object."""
    edges = np.roll(vertices, -1, axis=0) - vertices
    has_diagonal_edge = (edges != 0).all(axis=1).any()
    if has_diagonal_edge:  # The polygon was not traced from a mask.
        return vertices
    keeps_direction = (np.roll(edges, 1, axis=0) * np.roll(edges, -1, axis=0)).sum(axis=1) > 0
    is_step = keeps_direction & (np.abs(edges).sum(axis=1) == 1)
    keep_vertex = ~(is_step | np.roll(is_step, 1))
    keep_midpoint = ~(keep_vertex & np.roll(keep_vertex, -1))
    points = np.stack([vertices, vertices + edges / 2], axis=1)
    return points[np.stack([keep_vertex, keep_midpoint], axis=1)]


def read_silhouette(image: ImageSource) -> np.ndarray:
    """Read an image of one shape on a uniform background as a binary mask.

    Args:
        image: A path, encoded bytes or an array. The background may be lighter than the shape,
            darker, or transparent.

    Returns:
        A Boolean array of shape `(height, width)` that is true inside the shape.

    Raises:
        ImageError: If the image cannot be read.
        ShapeError: If the image does not have two distinct intensities, as in a photograph.

    Example:
        ```python
        index.add([outline_of(read_silhouette("key.png"))], source="key.png")
        ```
    """
    gray = read_image(image).mean(axis=-1)
    with suppress(ImageError):  # The image has no alpha channel.
        alpha = read_image(image, channels=[3])[..., 0]
        if alpha.min() < alpha.max() / 2:
            return alpha > alpha.max() / 2
    intensities = (gray - gray.min()) / (np.ptp(gray) or 1)
    is_light = intensities > 0.5
    contrast = 0.0
    if is_light.any():
        contrast = np.median(intensities[is_light]) - np.median(intensities[~is_light])
    if contrast < _MIN_CONTRAST:
        image_name = image if isinstance(image, str | PathLike) else "The image"
        raise ShapeError(
            f"{image_name} is not a silhouette (one uniform shape on a uniform background): its "
            f"contrast is {contrast:.2f}, and the minimum is {_MIN_CONTRAST}."
        )
    # A tightly cropped shape can cover most of the image border, but rarely also the corners.
    border = np.concatenate([is_light[0], is_light[-1], is_light[:, 0], is_light[:, -1]])
    corners = is_light[[0, 0, -1, -1], [0, -1, 0, -1]]
    has_light_background = border.mean() + corners.mean() > 1
    return ~is_light if has_light_background else is_light
