"""Size, shape and intensity measurements of polygons."""

import math
import re
from collections.abc import Sequence

import numpy as np
import shapely

from keras_ese.errors import ConfigError
from keras_ese.shapes.geometry import Polygons, compute_ragged_indices
from keras_ese.shapes.masks import rasterize_polygons
from keras_ese.shapes.rle import decode_run_lengths

# The keys of `Instances.measure`, in order, before those of each channel.
MEASUREMENT_COLUMNS = (
    "source",
    "object",
    "class",
    "score",
    "unit",
    "area",
    "perimeter",
    "centroid_x",
    "centroid_y",
    "major_axis",
    "minor_axis",
    "orientation",
    "circularity",
    "solidity",
    "mean_intensity",
    "mean_red",
    "mean_green",
    "mean_blue",
    "touches_border",
    "page",
)
# Each channel has one column for each of these, such as `mean_channel_0`.
_CHANNEL_STATISTICS = ("mean", "min", "max", "std", "integrated")
_CHANNEL_COLUMN = re.compile(rf"(?:{'|'.join(_CHANNEL_STATISTICS)})_channel_\d+")


def is_measurement_column(name: str) -> bool:
    """Test whether `name` is a key of `Instances.measure` for some channel count."""
    return name in MEASUREMENT_COLUMNS or _CHANNEL_COLUMN.fullmatch(name) is not None


def validate_pixel_size(pixel_size: float | None) -> None:
    """Raise `ConfigError` unless `pixel_size` is `None` or a finite, positive number."""
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise ConfigError(
            f"The pixel size must be a finite, positive number. Received: pixel_size={pixel_size}."
        )


def measure_geometry(polygons: np.ndarray, pixel_size: float = 1.0) -> dict[str, np.ndarray]:
    """Measure the size, position and shape of each polygon.

    Args:
        polygons: `(count, points, 2)` vertices, as `(x, y)` in pixels.
        pixel_size: The side length of a pixel, in the unit of the returned lengths and areas.

    Returns:
        Arrays of shape `(count,)` by column name. `orientation` is in degrees. The measurements
        that are undefined for a polygon without area are NaN.
    """
    batch = Polygons.from_arrays(polygons)
    areas = batch.compute_areas()
    perimeters = batch.compute_perimeters()
    centroids = batch.compute_centroids()
    hull_areas = shapely.area(shapely.convex_hull(shapely.linestrings(polygons)))
    with np.errstate(divide="ignore", invalid="ignore"):
        major_axes, minor_axes, orientations = _fit_ellipses(polygons - centroids[:, None])
        return {
            "area": areas * pixel_size**2,
            "perimeter": perimeters * pixel_size,
            "centroid_x": centroids[:, 0] * pixel_size,
            "centroid_y": centroids[:, 1] * pixel_size,
            "major_axis": major_axes * pixel_size,
            "minor_axis": minor_axes * pixel_size,
            "orientation": orientations,
            "circularity": 4 * np.pi * areas / perimeters**2,
            "solidity": areas / hull_areas,
        }


def measure_intensities(
    polygons: np.ndarray, image: np.ndarray | None, channels: Sequence[int] | None
) -> dict[str, np.ndarray]:
    """Compute the statistics of each channel over the pixels inside each polygon.

    Args:
        polygons: `(count, points, 2)` vertices, as `(x, y)` in pixels.
        image: `(height, width, channels)` pixels, or `None` if the image is not available.
        channels: The channels of `mean_intensity`, and of red, green and blue. `None` selects all.

    Returns:
        Arrays of shape `(count,)` by column name. A value is NaN if there is no image or the
        polygon covers no pixel. The means of red, green and blue are those of two or three
        selected channels, and otherwise NaN.
    """
    missing = np.full(len(polygons), np.nan)
    mean_intensity, rgb_means, channel_columns = missing, np.tile(missing, (3, 1)), {}
    if image is not None:
        statistics = _compute_channel_statistics(polygons, image)
        channel_columns = {
            f"{name}_channel_{channel}": statistics[index, channel]
            for channel in range(image.shape[2])
            for index, name in enumerate(_CHANNEL_STATISTICS)
        }
        means = statistics[0][list(channels or range(image.shape[2]))]
        mean_intensity = means.mean(axis=0)
        if len(means) in (2, 3):
            rgb_means[: len(means)] = means
    return {
        "mean_intensity": mean_intensity,
        "mean_red": rgb_means[0],
        "mean_green": rgb_means[1],
        "mean_blue": rgb_means[2],
        **channel_columns,
    }


def _compute_channel_statistics(polygons: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return `(statistics, channels, count)` values, in the order of `_CHANNEL_STATISTICS`."""
    height, width, channel_count = image.shape
    flat_image = np.ascontiguousarray(image).reshape(-1, channel_count)
    statistics = np.full((len(polygons), len(_CHANNEL_STATISTICS), channel_count), np.nan)
    for row, rle in enumerate(rasterize_polygons(polygons, height, width)):
        run_lengths = decode_run_lengths(rle)
        run_indices, run_offsets = compute_ragged_indices(run_lengths[1::2])
        x, y = np.divmod(run_lengths.cumsum()[::2][run_indices] + run_offsets, height)
        pixels = flat_image.take(y * width + x, axis=0)
        if not len(pixels):
            continue
        # NumPy reduces a contiguous axis several times faster than a strided one.
        values = np.ascontiguousarray(pixels.T)
        deviations = values.astype(np.float64)
        sums = deviations.sum(axis=1)
        means = sums / len(pixels)
        deviations -= means[:, None]
        variances = np.einsum("ij,ij->i", deviations, deviations) / len(pixels)
        statistics[row] = means, values.min(axis=1), values.max(axis=1), np.sqrt(variances), sums
    return np.moveaxis(statistics, 0, -1)


def _fit_ellipses(centered_polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the axis lengths and angles of the ellipses with the polygons' second moments."""
    x, y = np.moveaxis(centered_polygons, -1, 0)
    next_x, next_y = np.roll(x, -1, axis=1), np.roll(y, -1, axis=1)
    # Each edge forms a triangle with the centroid, which is weighted by its fraction of the area.
    weights = x * next_y - next_x * y
    weights /= 6 * weights.sum(axis=1, keepdims=True)
    xx = (weights * (x * x + x * next_x + next_x * next_x)).sum(axis=1)
    yy = (weights * (y * y + y * next_y + next_y * next_y)).sum(axis=1)
    xy = (weights * (x * y + (x * next_y + next_x * y) / 2 + next_x * next_y)).sum(axis=1)
    # The eigenvalues of the covariance matrix are `half_trace ± half_gap`.
    half_trace, half_gap = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    major_axes = 4 * np.sqrt(half_trace + half_gap)
    minor_axes = 4 * np.sqrt((half_trace - half_gap).clip(0))
    return major_axes, minor_axes, np.degrees(np.arctan2(2 * xy, xx - yy) / 2)
