"""Drawing of outlines and captions on images."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

type Color = tuple[int, int, int]

# OpenCV draws with fixed-point coordinates that have this many fractional bits.
_FRACTIONAL_BITS = 4
_FIXED_POINT_SCALE = 2**_FRACTIONAL_BITS


def to_display_rgb(image: np.ndarray) -> np.ndarray:
    """Convert an image to 8-bit RGB for display.

    Grayscale and high-bit-depth images are often dark, so their contrast is stretched. Two
    channels become red and green, and more than three become a composite with one hue each.

    Args:
        image: An array of shape `(height, width)` or `(height, width, channels)`.

    Returns:
        A new uint8 array of shape `(height, width, 3)`.
    """
    image = image.reshape(*image.shape[:2], -1)
    if image.shape[2] not in (1, 3):
        return _draw_composite(image)
    sample = image[:: 1 + len(image) // 256, :: 1 + image.shape[1] // 256]
    is_grayscale = (sample == sample[..., :1]).all()
    if image.dtype != np.uint8 or is_grayscale:
        low, high = np.percentile(sample, [0.1, 99.9])
        if high > low:
            image = (image.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
        image = image.clip(0, 255).astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3)).copy()


def _draw_composite(image: np.ndarray) -> np.ndarray:
    """Stretch each channel separately, and combine them in evenly spaced hues."""
    composite = np.zeros((*image.shape[:2], 3), np.uint8)
    for index in range(image.shape[2]):
        color = np.array(colorsys.hsv_to_rgb(index / max(image.shape[2], 3), 1, 1), np.float32)
        tinted = (to_display_rgb(image[..., index]) * color).astype(np.uint8)
        np.maximum(composite, tinted, out=composite)
    return composite


def get_palette_color(index: int) -> Color:
    """Return a bright RGB color. Golden-ratio steps give consecutive indices distant hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + index * 0.618034) % 1, 0.8, 255)
    return int(red), int(green), int(blue)


def draw_outlines(
    image: np.ndarray,
    polygons: Sequence[np.ndarray] | np.ndarray,
    color_indices: Sequence[int] | np.ndarray | None = None,
    captions: Sequence[str] | None = None,
    zoom: float = 1.0,
) -> np.ndarray:
    """Draw polygons with a translucent fill on a copy of an image.

    Args:
        image: Any image that `to_display_rgb` accepts.
        polygons: Arrays of shape `(point_count, 2)`, in pixels of `image`.
        color_indices: The palette index of each polygon. The default is its position.
        captions: The text to draw above each polygon.
        zoom: The factor by which the image is resized before drawing.

    Returns:
        An RGB uint8 array of the resized image.
    """
    canvas = to_display_rgb(image)
    if zoom != 1:
        height, width = canvas.shape[:2]
        size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
        interpolation = cv2.INTER_CUBIC if zoom > 1 else cv2.INTER_AREA
        canvas = cv2.resize(canvas, size, interpolation=interpolation)
    thickness = max(1, min(4, round(max(canvas.shape) / 700)))
    color_indices = range(len(polygons)) if color_indices is None else color_indices
    rgb_colors = [get_palette_color(int(index)) for index in color_indices]
    # In OpenCV, pixel centers have integer coordinates.
    contours = [
        np.rint((np.asarray(polygon) * zoom - 0.5) * _FIXED_POINT_SCALE).astype(np.int32)
        for polygon in polygons
    ]
    overlay = canvas.copy()
    for contour, color in zip(contours, rgb_colors, strict=True):
        cv2.fillPoly(overlay, [contour], color, shift=_FRACTIONAL_BITS)
    canvas = cv2.addWeighted(canvas, 0.82, overlay, 0.18, 0)
    for contour, color in zip(contours, rgb_colors, strict=True):
        cv2.polylines(canvas, [contour], True, color, thickness, cv2.LINE_AA, _FRACTIONAL_BITS)
    for contour, color, caption in zip(contours, rgb_colors, captions or (), strict=False):
        x, y = (contour.min(axis=0) // _FIXED_POINT_SCALE).tolist()
        _draw_caption(canvas, caption, x, y, color, thickness)
    return canvas


def _draw_caption(
    canvas: np.ndarray, text: str, x: int, y: int, background_color: Color, thickness: int
) -> None:
    """Draw text with its bottom left corner at `(x, y)`, shifted to be inside the canvas."""
    font = (cv2.FONT_HERSHEY_SIMPLEX, 0.4 * thickness)
    (width, height), baseline = cv2.getTextSize(text, *font, thickness)
    left = max(0, min(x, canvas.shape[1] - width))
    bottom = max(y, height + baseline)
    top = bottom - height - baseline
    cv2.rectangle(canvas, (left, top), (left + width, bottom), background_color, cv2.FILLED)
    cv2.putText(canvas, text, (left, bottom - baseline), *font, (0, 0, 0), thickness, cv2.LINE_AA)
