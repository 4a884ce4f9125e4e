"""Assignment of feature map cells to instances by centrality, for the `peaks` detector."""

from typing import NamedTuple

import tensorflow as tf

from keras_ese.models.targets import InstanceTargets

# A level is assigned the instances whose size, `sqrt(area)`, spans this range of its cells.
# Adjacent levels overlap, so that no instance gets only a weak score on both.
LEVEL_SPAN_RANGE = (2.5, 8.0)

# Distances are measured to an outline that is subsampled to about this many edges.
_SUBSAMPLED_EDGE_COUNT = 24


class CellAssignment(NamedTuple):
    """The `n` positive cells of one level.

    Attributes:
        cell_indices: `(n,)` indices into the flattened `(batch, rows, columns)` level.
        instance_indices: `(n,)`, the instance that each cell is assigned to.
        centralities: `(n,)`, above 0 and at most 1.
    """

    cell_indices: tf.Tensor
    instance_indices: tf.Tensor
    centralities: tf.Tensor


def assign_cells(
    targets: InstanceTargets, stride: int, map_shape: tf.Tensor, is_finest: bool, is_coarsest: bool
) -> CellAssignment:
    """Assign each cell of a level to the instance in which it has the highest centrality.

    Centrality is a cell's signed distance to the outline, scaled so that each instance's maximum
    is 1. An instance that is too small or thin to contain a cell center gets its nearest cell.

    Args:
        targets: The batch's instances.
        stride: The level's stride.
        map_shape: The level's `(batch, rows, columns)`.
        is_finest: Whether the level also gets instances below `LEVEL_SPAN_RANGE`.
        is_coarsest: Whether the level also gets instances above `LEVEL_SPAN_RANGE`.
    """
    min_span, max_span = LEVEL_SPAN_RANGE
    spans = tf.sqrt(targets.areas) / stride
    is_in_level = ((spans >= min_span) | is_finest) & ((spans <= max_span) | is_coarsest)

    # Enumerate the cells in each instance's box.
    last_cell = tf.stack([map_shape[2], map_shape[1]]) - 1
    top_left = tf.clip_by_value(tf.cast(targets.boxes[:, :2] / stride, tf.int32), 0, last_cell)
    bottom_right = tf.clip_by_value(tf.cast(targets.boxes[:, 2:] / stride, tf.int32), 0, last_cell)
    widths, heights = tf.unstack(bottom_right - top_left + 1, axis=1)
    cell_counts = tf.where(is_in_level, widths * heights, 0)
    box_cells = tf.ragged.range(cell_counts, row_splits_dtype=tf.int32)
    instance_indices, offsets = box_cells.value_rowids(), box_cells.flat_values
    row_lengths = tf.gather(widths, instance_indices)
    columns = tf.gather(top_left[:, 0], instance_indices) + offsets % row_lengths
    rows = tf.gather(top_left[:, 1], instance_indices) + offsets // row_lengths

    step = max(1, targets.outlines.shape[-1] // _SUBSAMPLED_EDGE_COUNT)
    x = (tf.cast(columns, tf.float32) + 0.5) * stride
    y = (tf.cast(rows, tf.float32) + 0.5) * stride
    distances = _compute_signed_distances(targets.outlines[..., ::step], instance_indices, x, y)
    max_distances = tf.math.unsorted_segment_max(distances, instance_indices, tf.size(spans))
    max_distances = tf.gather(max_distances, instance_indices)
    centralities = 1 - (max_distances - distances) / tf.maximum(max_distances, stride / 2)

    image_indices = tf.gather(targets.image_indices, instance_indices)
    cell_indices = (image_indices * map_shape[1] + rows) * map_shape[2] + columns
    # Ties go to the smaller instance, which has fewer other cells.
    priorities = centralities - 1e-3 * tf.math.log1p(tf.gather(spans, instance_indices))
    maxima = tf.math.unsorted_segment_max(priorities, cell_indices, tf.reduce_prod(map_shape))
    positives = tf.where((centralities > 0) & (priorities >= tf.gather(maxima, cell_indices)))[:, 0]
    return CellAssignment(
        tf.gather(cell_indices, positives),
        tf.gather(instance_indices, positives),
        tf.gather(centralities, positives),
    )


def _compute_signed_distances(
    outlines: tf.Tensor, instance_indices: tf.Tensor, x: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    """Compute each point's distance to its instance's outline: positive inside, else negative."""
    # (ex, ey) are the edge vectors, and (px, py) the vectors from each edge's start to the point.
    edges = tf.roll(outlines, -1, axis=2) - outlines
    ex, ey = (tf.gather(edges[:, axis], instance_indices) for axis in (0, 1))
    px = x[:, None] - tf.gather(outlines[:, 0], instance_indices)
    py = y[:, None] - tf.gather(outlines[:, 1], instance_indices)
    projections = tf.clip_by_value((px * ex + py * ey) / (ex * ex + ey * ey + 1e-9), 0, 1)
    squared_distances = tf.square(px - projections * ex) + tf.square(py - projections * ey)
    # The even-odd rule, on a horizontal ray.
    is_crossing = ((py >= 0) != (py >= ey)) & ((py * ex > px * ey) == (ey > 0))
    is_inside = tf.reduce_sum(tf.cast(is_crossing, tf.int32), axis=1) % 2 == 1
    return tf.sqrt(tf.reduce_min(squared_distances, axis=1)) * tf.where(is_inside, 1.0, -1.0)
