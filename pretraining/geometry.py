"""Operations on one closed polygon of shape `(point_count, 2)`, with static shapes for XLA."""

import jax
import jax.numpy as jnp
from jax import Array


def compute_signed_area(points: Array) -> Array:
    """Return the area, which is positive if the polygon is clockwise on the screen."""
    x, y = (points - points[0]).T
    return jnp.sum(x * jnp.roll(y, -1) - jnp.roll(x, -1) * y) / 2


def compute_edge_lengths(points: Array) -> Array:
    """Return the length of the edge that starts at each point."""
    return jnp.linalg.norm(jnp.roll(points, -1, axis=0) - points, axis=1)


def clip_polygon(points: Array, size: int) -> Array:
    """Clip a densely sampled polygon to a square. Removed points repeat an earlier point."""
    for axis, sign, limit in ((0, 1, 0), (1, 1, 0), (0, -1, size), (1, -1, size)):
        is_inside = sign * (points[:, axis] - limit) >= 0
        is_kept = is_inside | jnp.roll(is_inside, 1) | jnp.roll(is_inside, -1)
        indices = jax.lax.cummax(jnp.where(is_kept, jnp.arange(len(points)), -1))
        points = points.at[:, axis].set(jnp.where(is_inside, points[:, axis], limit))
        points = points[jnp.where(indices < 0, indices[-1], indices)]
    return points


def resample_polygon(points: Array, point_count: int, phase: Array | float = 0.0) -> Array:
    """Return evenly spaced points. The first lies at the fraction `phase` of the perimeter."""
    lengths = compute_edge_lengths(points)
    starts = jnp.cumsum(lengths) - lengths
    positions = (jnp.arange(point_count) / point_count + phase) % 1 * lengths.sum()
    edges = jnp.searchsorted(starts, positions, side="right", method="compare_all") - 1
    fractions = jnp.clip((positions - starts[edges]) / jnp.maximum(lengths[edges], 1e-9), 0, 1)
    return points[edges] + fractions[:, None] * (jnp.roll(points, -1, axis=0) - points)[edges]


def compute_signature(points: Array, point_count: int) -> Array:
    """Return the points of keras-ese's `outline` signature, in the polygon's own coordinates."""
    low, high = points.min(axis=0), points.max(axis=0)
    sizes = jnp.maximum(high - low, 1e-6)
    points = (points - low) / sizes
    x, y = resample_polygon(points, 32).T
    harmonic = jnp.sum((x + 1j * y) * jnp.exp(-2j * jnp.pi * jnp.arange(32) / 32))
    return low + sizes * resample_polygon(points, point_count, -jnp.angle(harmonic) / (2 * jnp.pi))


def compute_signed_distances(queries: Array, points: Array) -> Array:
    """Return the distance from each of `(n, 2)` queries to the polygon, positive inside it."""
    edge_x, edge_y = (jnp.roll(points, -1, axis=0) - points).T
    x, y = (queries[:, None, axis] - points[:, axis] for axis in (0, 1))
    fractions = jnp.clip((x * edge_x + y * edge_y) / (edge_x**2 + edge_y**2 + 1e-9), 0, 1)
    squared = jnp.min((x - fractions * edge_x) ** 2 + (y - fractions * edge_y) ** 2, axis=1)
    crossings = ((y >= 0) != (y >= edge_y)) & ((y * edge_x > x * edge_y) == (edge_y > 0))
    return jnp.sqrt(squared) * jnp.where(crossings.sum(axis=1) % 2 == 1, 1, -1)


def compute_offsets(queries: Array, points: Array) -> Array:
    """Return the vector from each of `(n, 2)` queries to an evenly sampled polygon."""
    x, y = (queries[:, None, axis] - points[:, axis] for axis in (0, 1))
    nearest = jnp.argmin(x**2 + y**2, axis=1)
    tangents = ((jnp.roll(points, -1, axis=0) - jnp.roll(points, 1, axis=0)) / 4)[nearest]
    offsets = points[nearest] - queries
    fractions = -jnp.sum(offsets * tangents, axis=1) / (jnp.sum(tangents**2, axis=1) + 1e-9)
    return offsets + jnp.clip(fractions, -1, 1)[:, None] * tangents
