"""Operations on `x0, y0, x1, y1` boxes."""

import numpy as np

# A predicted outline ends slightly before the image border that truncates its object.
_BORDER_TOLERANCE_PIXELS = 0.99


def is_on_border(boxes: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Test whether each box touches the border of its image.

    Args:
        boxes: `(count, 4)` corners, in pixels.
        image_size: The height and width of the image.

    Returns:
        A Boolean array of shape `(count,)`.
    """
    margins = np.hstack([boxes[:, :2], image_size[::-1] - boxes[:, 2:]])
    return margins.min(axis=1) < _BORDER_TOLERANCE_PIXELS
