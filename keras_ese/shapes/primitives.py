"""Ellipses and rectangles as flat polygons: `[x0, y0, x1, y1, ...]`."""

import numpy as np


def make_ellipse(
    x: float, y: float, x_radius: float, y_radius: float, angle: float = 0
) -> list[float]:
    """Approximate an ellipse with a flat polygon, to within 0.05 pixels.

    Args:
        x: The x coordinate of the center.
        y: The y coordinate of the center.
        x_radius: The horizontal semi-axis, before rotation.
        y_radius: The vertical semi-axis, before rotation.
        angle: The clockwise rotation, in radians.
    """
    max_radius = abs(max(x_radius, y_radius))
    point_count = int(np.clip(np.nan_to_num(np.ceil(10 * np.sqrt(max_radius))), 16, 1024))
    phases = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    points = (x_radius * np.cos(phases) + 1j * y_radius * np.sin(phases)) * np.exp(1j * angle)
    return (points + complex(x, y)).view(np.float64).tolist()


def make_rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """Convert two opposite corners of an axis-aligned rectangle to a flat polygon."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]
