"""Batches of closed polygons.

Points are `(x, y)` in continuous pixel coordinates: the first pixel spans 0 to 1, and y points
down. "Clockwise" refers to the image as displayed.
Boxes are `x0, y0, x1, y1`. A polygon is closed without repeating its first point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_ese.errors import ShapeError


def compute_ragged_indices(row_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the row and column index of each element of a ragged array.

    Args:
        row_lengths: An integer array of shape `(row_count,)`.

    Returns:
        `(row_indices, column_indices)`, each of shape `(row_lengths.sum(),)`.
    """
    row_indices = np.repeat(np.arange(len(row_lengths)), row_lengths)
    row_starts = np.cumsum(row_lengths) - row_lengths
    return row_indices, np.arange(len(row_indices)) - row_starts[row_indices]


@dataclass(frozen=True, eq=False)
class Polygons:
    """A ragged batch of polygons, stored in one array so that every operation is vectorized.

    Attributes:
        points: The concatenated points of all polygons, of shape `(counts.sum(), 2)`.
        counts: The number of points of each polygon, at least 1, of shape `(polygon_count,)`.
    """

    points: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_arrays(cls, polygons: Polygons | Sequence[np.ndarray] | np.ndarray) -> Polygons:
        """Validate and concatenate polygons.

        Args:
            polygons: A list of `(point_count, 2)` arrays, an array of shape
                `(polygon_count, point_count, 2)`, or a `Polygons`, which is returned unchanged.

        Raises:
            ShapeError: If a polygon has the wrong shape, fewer than 3 points, or a non-finite
                coordinate.
        """
        if isinstance(polygons, Polygons):
            return polygons
        arrays = [np.asarray(polygon) for polygon in polygons]
        for index, array in enumerate(arrays):
            if array.ndim != 2 or array.shape[1] != 2 or len(array) < 3:
                raise ShapeError(
                    f"Polygon {index} has shape {array.shape}; expected 3 or more (x, y) points."
                )
        points = np.concatenate([np.empty((0, 2)), *arrays])
        batch = cls(points, np.array([len(array) for array in arrays], np.int64))
        if not np.isfinite(points).all():
            index = batch.polygon_indices[np.argmin(np.isfinite(points).all(axis=1))]
            raise ShapeError(f"Polygon {index} has a coordinate that is NaN or infinite.")
        return batch

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[np.ndarray]:
        for start, count in zip(self.starts, self.counts, strict=True):
            yield self.points[start : start + count]

    @cached_property
    def starts(self) -> np.ndarray:
        """The index in `points` of each polygon's first point."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def polygon_indices(self) -> np.ndarray:
        """The index of the polygon that each point belongs to."""
        return np.repeat(np.arange(len(self)), self.counts)

    @cached_property
    def next_points(self) -> np.ndarray:
        """The successor of each point in its polygon, with the same shape as `points`."""
        next_points = np.roll(self.points, -1, axis=0)
        next_points[self.starts + self.counts - 1] = self.points[self.starts]
        return next_points

    def _sum_per_polygon(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def _compute_cross_products(self) -> np.ndarray:
        (x0, y0), (x1, y1) = self.points.T, self.next_points.T
        return x0 * y1 - x1 * y0

    def _compute_edge_lengths(self) -> np.ndarray:
        dx, dy = (self.next_points - self.points).T
        return np.sqrt(dx * dx + dy * dy)

    def compute_signed_areas(self) -> np.ndarray:
        """Compute the area of each polygon, which is negative if it is counterclockwise."""
        return self._sum_per_polygon(self._compute_cross_products()) / 2

    def compute_areas(self) -> np.ndarray:
        """Compute the unsigned area of each polygon."""
        return np.abs(self.compute_signed_areas())

    def compute_perimeters(self) -> np.ndarray:
        """Compute the perimeter of each polygon."""
        return self._sum_per_polygon(self._compute_edge_lengths())

    def compute_boxes(self) -> np.ndarray:
        """Compute the bounding boxes, of shape `(polygon_count, 4)`."""
        top_left = np.minimum.reduceat(self.points, self.starts)
        return np.hstack([top_left, np.maximum.reduceat(self.points, self.starts)])

    def compute_centroids(self) -> np.ndarray:
        """Compute the `(polygon_count, 2)` centers of mass, or the mean point if the area is 0."""
        cross_products = self._compute_cross_products()[:, None]
        weights = 3 * self._sum_per_polygon(cross_products)
        moments = self._sum_per_polygon((self.points + self.next_points) * cross_products)
        means = self._sum_per_polygon(self.points) / self.counts[:, None]
        return np.divide(moments, weights, out=means, where=np.abs(weights) > 1e-9)

    def take(self, indices: np.ndarray) -> Polygons:
        """Select polygons with an index array or a Boolean mask."""
        counts = self.counts[indices]
        rows, offsets = compute_ragged_indices(counts)
        return Polygons(self.points[self.starts[indices][rows] + offsets], counts)

    def transform(self, matrix: np.ndarray) -> Polygons:
        """Apply an affine transform, given as a matrix of shape `(2, 3)`."""
        return Polygons(self.points @ matrix[:, :2].T + matrix[:, 2], self.counts)

    def normalize(self, centers: np.ndarray, scales: np.ndarray) -> Polygons:
        """Compute `(points - center) / scale`, where each argument has one row per polygon."""
        centers, scales = (np.repeat(rows, self.counts, axis=0) for rows in (centers, scales))
        return Polygons((self.points - centers) / scales, self.counts)

    def orient_clockwise(self) -> Polygons:
        """Reverse the point order of each counterclockwise polygon."""
        order = np.arange(len(self.points))
        reversed_order = (2 * self.starts + self.counts - 1)[self.polygon_indices] - order
        is_counterclockwise = (self.compute_signed_areas() < 0)[self.polygon_indices]
        return Polygons(
            self.points[np.where(is_counterclockwise, reversed_order, order)], self.counts
        )

    def resample(self, point_count: int, phases: np.ndarray | None = None) -> np.ndarray:
        """Sample points at equal arc lengths along each polygon.

        Args:
            point_count: The number of points per polygon.
            phases: The position of each polygon's first sample, as a fraction of its perimeter.
                The default is 0, which is its first point.

        Returns:
            Points of shape `(polygon_count, point_count, 2)`.
        """
        edge_lengths = self._compute_edge_lengths()
        edge_offsets = np.cumsum(edge_lengths) - edge_lengths
        fractions = np.arange(point_count) / point_count
        if phases is not None:
            fractions = (fractions + phases[:, None]) % 1
        perimeters = self._sum_per_polygon(edge_lengths)
        sample_offsets = edge_offsets[self.starts, None] + fractions * perimeters[:, None]
        edge_indices = np.searchsorted(edge_offsets, sample_offsets, side="right") - 1
        last_edges = self.starts + self.counts - 1
        edge_indices = np.clip(edge_indices, self.starts[:, None], last_edges[:, None])
        distances = sample_offsets - edge_offsets[edge_indices]
        weights = distances / np.maximum(edge_lengths[edge_indices], 1e-12)
        edge_vectors = (self.next_points - self.points).take(edge_indices, axis=0)
        return self.points.take(edge_indices, axis=0) + weights[..., None] * edge_vectors

    def clip(self, width: float, height: float) -> tuple[Polygons, np.ndarray]:
        """Clip the polygons to the box `0, 0, width, height` (Sutherland-Hodgman).

        Returns:
            The polygons that are not entirely outside the box, and their indices in this batch.
        """
        polygons, kept_indices = self, np.arange(len(self))
        for axis, sign, limit in ((0, 1, 0), (1, 1, 0), (0, -1, width), (1, -1, height)):
            edge_starts, edge_ends = polygons.points, polygons.next_points
            # Signed distances to this side of the box, which are positive inside.
            start_distances = sign * (edge_starts[:, axis] - limit)
            end_distances = sign * (edge_ends[:, axis] - limit)
            is_inside = start_distances >= 0
            if is_inside.all():
                continue
            is_crossing = is_inside != (end_distances >= 0)
            weights = start_distances / np.where(is_crossing, start_distances - end_distances, 1)
            intersections = edge_starts + weights[:, None] * (edge_ends - edge_starts)
            is_emitted = np.stack([is_inside, is_crossing], axis=1)
            points = np.stack([edge_starts, intersections], axis=1)[is_emitted]
            counts = polygons._sum_per_polygon(is_emitted.sum(axis=1))
            polygons, kept_indices = Polygons(points, counts[counts > 0]), kept_indices[counts > 0]
        return polygons, kept_indices
