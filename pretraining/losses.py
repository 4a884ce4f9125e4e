"""The losses of keras-ese's `peaks` detector and contour refinement, for one image, in JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pretraining import geometry
from pretraining.network import Weights, apply_dense
from pretraining.settings import FIELD_STRIDE, SNAP_STEP_COUNT
from pretraining.targets import CELLS, CROP_SIZE, Targets

_MIN_SHAPE_CENTRALITY = 0.45
_CELLS_PER_INSTANCE = 3
_POINTS_WEIGHT, _OFFSET_WEIGHT, _QUALITY_WEIGHT, _OBJECTNESS_WEIGHT = 6.0, 25.0, 0.5, 0.5


class ShapeBasis(NamedTuple):
    """Maps the shape head's outputs to points relative to the box: `mean + outputs @ basis`."""

    mean: Array
    basis: Array


def compute_losses(
    weights: Weights,
    shape_basis: ShapeBasis,
    key: Array,
    features: Array,
    field: Array,
    targets: Targets,
) -> dict[str, Array]:
    """Return the class, shape and snap losses of one image, each summed over its instances.

    Args:
        weights: The trainable variables.
        shape_basis: The decoder of the shape head.
        key: A random key.
        features: `(cells, width)` head features, in the order of `CELLS`.
        field: `(rows, columns, channels)` snap field.
        targets: The instances of the image.
    """
    sample_key, jitter_key = jax.random.split(key)
    logits = apply_dense(weights, "output_classes", features).astype(jnp.float32)
    # The last class is class-agnostic objectness.
    is_objectness = jnp.arange(logits.shape[1]) == logits.shape[1] - 1
    cell_labels = targets.labels[targets.centralities.argmax(axis=0)]
    is_positive = (cell_labels[:, None] == jnp.arange(logits.shape[1])) | is_objectness
    expected = is_positive * targets.centralities.max(axis=0)[:, None]
    scores = jax.nn.sigmoid(logits)
    class_losses = _compute_cross_entropy(logits, expected) * jnp.square(scores - expected)
    class_loss = jnp.sum(class_losses * jnp.where(is_objectness, _OBJECTNESS_WEIGHT, 1))

    # Sampling cells in proportion to their weights estimates the weighted mean over all cells.
    is_central = targets.centralities > _MIN_SHAPE_CENTRALITY
    objectness = jax.lax.stop_gradient(scores[:, -1])
    cumulative = jnp.cumsum(is_central * targets.centralities**2 * (objectness + 0.1), axis=1)
    draws = jax.random.uniform(sample_key, (len(cumulative), _CELLS_PER_INSTANCE, 1))
    cell_indices = jnp.sum(cumulative[:, None] < draws * cumulative[:, None, -1:], axis=2)
    is_assigned = is_central.any(axis=1)

    hidden = jax.nn.relu(apply_dense(weights, "hidden", features[cell_indices].astype(jnp.float32)))
    outlines, shape_losses = jax.vmap(_decode_shapes, (None, 0, 0, 0, 0, 0))(
        shape_basis,
        apply_dense(weights, "output_shape", hidden),
        jnp.asarray(CELLS)[cell_indices],
        targets.outlines.min(axis=1),
        targets.outlines.max(axis=1),
        targets.signatures,
    )
    outlines = _jitter_outlines(jitter_key, jax.lax.stop_gradient(outlines[:, 0]))
    snap_losses = jax.vmap(_compute_snap_loss, (None, None, 0, 0, 0, 0))(
        weights, field.astype(jnp.float32), hidden[:, 0], outlines, targets.outlines, targets.areas
    )
    return {
        "class": class_loss,
        "shape": jnp.sum(is_assigned * shape_losses),
        "snap": jnp.sum(is_assigned * snap_losses),
    }


def _compute_cross_entropy(logits: Array, expected: Array) -> Array:
    return jax.nn.softplus(logits) - logits * expected


def _decode_shapes(
    shape_basis: ShapeBasis, outputs: Array, cells: Array, low: Array, high: Array, signature: Array
) -> tuple[Array, Array]:
    """Return the outlines that several cells predict for one instance, and their mean loss."""
    strides = cells[:, 2:]
    centers = cells[:, :2] + strides * outputs[:, :2]
    sizes = 5 * strides * jnp.exp(jnp.clip(0.5 * outputs[:, 2:4], -4, 4))
    shapes = shape_basis.mean + jnp.tensordot(outputs[:, 6:], shape_basis.basis, 1)
    outlines = centers[:, None] + sizes[:, None] * shapes
    box_errors = jnp.abs(centers - sizes / 2 - low) + jnp.abs(centers + sizes / 2 - high)
    errors = jnp.abs(outlines - signature).mean(axis=1)
    errors += (box_errors + jnp.abs(centers - (low + high) / 2)) / 4
    return outlines, _POINTS_WEIGHT * jnp.mean(errors / (high - low + 2))


def _jitter_outlines(key: Array, outlines: Array) -> Array:
    stretch, shift = jax.random.normal(key, (2, len(outlines), 1, 2))
    centered = outlines - outlines.mean(axis=1, keepdims=True)
    return (
        outlines + 0.04 * stretch * centered + 0.015 * shift * jnp.ptp(outlines, 1, keepdims=True)
    )


def _compute_snap_loss(
    weights: Weights, field: Array, hidden: Array, points: Array, outline: Array, area: Array
) -> Array:
    """Refine `points` as the `Snap` layer does, and return the loss of its offsets and quality."""

    def filter_points(points: Array, taps: dict[int, float]) -> Array:
        terms = [tap * jnp.roll(points, -offset, axis=0) for offset, tap in taps.items()]
        return sum(terms[1:], terms[0])

    max_offset = 2 * FIELD_STRIDE + 0.1 * jnp.sqrt(area)
    instance_gate = hidden @ weights["snap/output_object"] + weights["snap/bias"]
    step_offsets, errors = [], []
    for step in range(SNAP_STEP_COUNT):
        if step:
            points = filter_points(points, {-1: 0.25, 0: 0.5, 1: 0.25})
        points = jnp.clip(points, 0, CROP_SIZE)
        dx, dy = filter_points(points, {-2: -1, -1: -2, 1: 2, 2: 1}).T
        normals = jnp.stack([dy, -dx], axis=1) * jax.lax.rsqrt(dx**2 + dy**2 + 1e-6)[:, None]
        values, bilinear_weights = _gather_corners(field, points / FIELD_STRIDE - 0.5)
        gates = instance_gate + jnp.sum(normals[..., None] * weights["snap/output_normal"], axis=1)
        offsets = FIELD_STRIDE * jnp.sum(bilinear_weights * jnp.sum(values * gates, axis=2), axis=0)
        expected = jnp.sum(geometry.compute_offsets(points, outline) * normals, axis=1)
        errors.append(jnp.abs(offsets - jnp.clip(expected, -max_offset, max_offset)))
        step_offsets.append(jax.lax.stop_gradient(offsets))
        points += normals * step_offsets[-1][:, None]
    offset_loss = jnp.mean(jnp.stack(errors)) / (jnp.sqrt(area) + 4 * FIELD_STRIDE)

    points = jnp.clip(points, 0, CROP_SIZE)
    gaps = geometry.compute_offsets(points, outline), geometry.compute_offsets(outline[::2], points)
    gap = jnp.linalg.norm(jnp.stack(gaps), axis=-1).mean()
    iou = jnp.exp(-gap * geometry.compute_edge_lengths(outline).sum() / area)
    evidence = jnp.hstack([hidden, values.mean(axis=(0, 1)), jnp.abs(step_offsets[0]).mean()])
    quality_logit = jnp.sum(evidence * weights["snap/output_rating"][:, 0])
    quality_loss = _compute_cross_entropy(quality_logit, jax.nn.relu(2 * iou - 1))
    return _OFFSET_WEIGHT * offset_loss + _QUALITY_WEIGHT * quality_loss


def _gather_corners(field: Array, positions: Array) -> tuple[Array, Array]:
    """Return `(4, points, channels)` values of the nearest cells and `(4, points)` weights."""
    corners = jnp.clip(positions.astype(jnp.int32), 0, len(field) - 2)
    (left, top), (x, y) = corners.T, (positions - corners).T
    rows, columns = top + jnp.array([[0], [0], [1], [1]]), left + jnp.array([[0], [1], [0], [1]])
    return field[rows, columns], jnp.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y])
