"""Signatures, which represent an outline as a center, a scale and a fixed number of points."""

import cv2
import numpy as np

from keras_ese.shapes.geometry import Polygons, compute_ragged_indices

SIGNATURES = ("outline", "radial", "box_radial")
CENTERS = ("inner", "centroid")

# The side length of the raster whose distance transform locates the inner center.
_GRID_SIZE = 48
_MIN_BOX_SIZE = 1e-6
# The number of points from which the phase of the first harmonic is estimated.
_PHASE_SAMPLE_COUNT = 32


def compute_ray_directions(ray_count: int) -> np.ndarray:
    """Compute `(ray_count, 2)` evenly spaced unit vectors, clockwise from x when y points down."""
    angles = 2 * np.pi * np.arange(ray_count) / ray_count
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def compute_signatures(
    polygons: Polygons, signature: str, center: str, point_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample each polygon at a fixed number of points, and normalize their position and size.

    Args:
        polygons: The polygons, in pixels.
        signature: One of `SIGNATURES`, which `Codec` describes.
        center: One of `CENTERS`. The `"outline"` signature always uses the center of the box.
        point_count: The number of points per polygon.

    Returns:
        The centers `(count, 2)`, the scales `(count, 2)`, and the normalized points
        `(count, point_count, 2)`. The sampled points in pixels are `center + scale * points`.
    """
    boxes = polygons.compute_boxes()
    scales = np.maximum(boxes[:, 2:] - boxes[:, :2], _MIN_BOX_SIZE)
    if signature == "outline":
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        points = _resample_phase_aligned(polygons.normalize(centers, scales), point_count)
        return centers, scales, points
    if signature == "radial":
        scales = np.hypot(*scales.T)[:, None].repeat(2, axis=1)
    centers = compute_inner_centers(polygons) if center == "inner" else polygons.compute_centroids()
    radii = compute_farthest_radii(polygons.normalize(centers, scales), point_count)
    return centers, scales, radii[..., None] * compute_ray_directions(point_count)


def _resample_phase_aligned(polygons: Polygons, point_count: int) -> np.ndarray:
    """Resample clockwise, starting where the first Fourier harmonic has zero phase."""
    # This start point is continuous under deformation of the shape. A corner or a ray intersection
    # is not, so the network would learn the average of two parameterizations of one shape.
    polygons = polygons.orient_clockwise()
    points = polygons.resample(_PHASE_SAMPLE_COUNT)
    dft_weights = np.exp(-2j * np.pi * np.arange(_PHASE_SAMPLE_COUNT) / _PHASE_SAMPLE_COUNT)
    first_harmonics = (points[..., 0] + 1j * points[..., 1]) @ dft_weights
    return polygons.resample(point_count, phases=-np.angle(first_harmonics) / (2 * np.pi))


def compute_inner_centers(polygons: Polygons) -> np.ndarray:
    """Compute the `(count, 2)` interior points farthest from the boundary (ESE-Seg, 3.1)."""
    boxes = polygons.compute_boxes()
    long_sides = np.maximum((boxes[:, 2:] - boxes[:, :2]).max(axis=1), _MIN_BOX_SIZE)
    cell_sizes = long_sides[:, None] / (_GRID_SIZE - 4)
    origins = (boxes[:, :2] + boxes[:, 2:]) / 2 - cell_sizes * (_GRID_SIZE // 2)
    # Fixed-point coordinates with 4 fractional bits.
    vertices = np.rint(polygons.normalize(origins, cell_sizes).points * 16).astype(np.int32)
    offsets = np.arange(_GRID_SIZE + 1, dtype=np.float32) - _GRID_SIZE // 2
    # Of the cells with equal distances, select the one nearest to the center of the box.
    tie_breaker = 1e-3 * np.hypot(offsets[:, None], offsets)
    cell_indices = np.empty(len(polygons), np.int64)
    for index, outline in enumerate(Polygons(vertices, polygons.counts)):
        mask = cv2.fillPoly(np.zeros(tie_breaker.shape, np.uint8), [outline], 1, shift=4)
        cell_indices[index] = (cv2.distanceTransform(mask, cv2.DIST_L2, 5) - tie_breaker).argmax()
    rows, columns = np.divmod(cell_indices, _GRID_SIZE + 1)
    return origins + cell_sizes * np.stack([columns, rows], axis=-1)


def compute_farthest_radii(polygons: Polygons, ray_count: int) -> np.ndarray:
    """Cast rays from the origin, and measure the distance to each ray's farthest intersection.

    An edge is tested only against the rays that it spans, so the cost is O(points + rays).

    Args:
        polygons: The polygons, in coordinates relative to the origin of the rays.
        ray_count: The number of rays, whose directions are `compute_ray_directions(ray_count)`.

    Returns:
        Distances of shape `(count, ray_count)`, which are 0 where a ray misses its polygon.
    """
    (x0, y0), (x1, y1) = polygons.points.T, polygons.next_points.T
    cross_products = x0 * y1 - x1 * y0
    # Angles are in units of the spacing between rays.
    rays_per_radian = ray_count / (2 * np.pi)
    start_angles = np.arctan2(y0, x0) * rays_per_radian
    end_angles = start_angles + np.arctan2(cross_products, x0 * x1 + y0 * y1) * rays_per_radian
    first_rays = np.ceil(np.minimum(start_angles, end_angles) - 1e-9).astype(np.int64)
    last_rays = np.floor(np.maximum(start_angles, end_angles) + 1e-9).astype(np.int64)
    edge_indices, ray_offsets = compute_ragged_indices(last_rays - first_rays + 1)
    ray_indices = (first_rays[edge_indices] + ray_offsets) % ray_count
    cosines, sines = compute_ray_directions(ray_count).T
    determinants = (
        cosines[ray_indices] * (y1 - y0)[edge_indices]
        - sines[ray_indices] * (x1 - x0)[edge_indices]
    )
    distances = np.divide(
        cross_products[edge_indices],
        determinants,
        out=np.zeros_like(determinants),
        where=abs(determinants) > 1e-12,
    )
    radii = np.zeros(len(polygons) * ray_count)
    flat_indices = polygons.polygon_indices[edge_indices] * ray_count + ray_indices
    np.maximum.at(radii, flat_indices, distances)
    return radii.reshape(-1, ray_count)
