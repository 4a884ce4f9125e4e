"""The ground-truth instances of a batch, in the form that the losses use."""

from typing import NamedTuple

import tensorflow as tf


class InstanceTargets(NamedTuple):
    """The `n` instances of a batch, without padding. Coordinates are in network pixels.

    Attributes:
        image_indices: `(n,)`, the index of each instance's image in the batch.
        labels: `(n,)` class indices.
        boxes: `(n, 4)`, as `(x0, y0, x1, y1)`.
        areas: `(n,)`.
        centers: `(n, 2)`, as the codec defines them.
        signatures: `(n, 2, codec.num_points)`, the target of each point that the codec decodes.
        outlines: `(n, 2, points)`, clockwise, evenly spaced and denser than `signatures`.
    """

    image_indices: tf.Tensor
    labels: tf.Tensor
    boxes: tf.Tensor
    areas: tf.Tensor
    centers: tf.Tensor
    signatures: tf.Tensor
    outlines: tf.Tensor

    @classmethod
    def from_padded_batch(cls, batch: dict[str, tf.Tensor]) -> InstanceTargets:
        """Create targets from `(batch, max_instances, ...)` tensors, where label -1 is padding."""
        indices = tf.cast(tf.where(batch["labels"] >= 0), tf.int32)
        return cls(indices[:, 0], *(tf.gather_nd(batch[name], indices) for name in cls._fields[1:]))

    def gather(self, indices: tf.Tensor) -> InstanceTargets:
        """Return the instances at `indices`."""
        return InstanceTargets(*(tf.gather(column, indices) for column in self))
