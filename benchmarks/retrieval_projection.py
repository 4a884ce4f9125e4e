"""Fit `retrieval/descriptors/projection.npy`, the principal components of random outlines.

    python benchmarks/retrieval_projection.py OUT.npy

No real shape and no label goes into it. Stored indexes depend on the shipped file, so a new
matrix is a new descriptor, never a replacement.
"""

import sys

import numpy as np
from retrieval_shapes import generate_shapes

from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_contours
from retrieval.descriptors.descriptor import SHAPE_DIMENSIONS
from retrieval.descriptors.features import compute_invariant_features

SHAPE_COUNT = 20_000
# Halfway between leaving the components as they are (0) and making them all equal (0.5).
WHITENING = 0.25


def main(path: str) -> None:
    shapes = generate_shapes(SHAPE_COUNT, np.random.default_rng(0))
    blocks = compute_invariant_features(compute_contours(Polygons.from_arrays(shapes)))
    # Each block gets the same variance.
    weights = np.hstack(
        [np.full(block.shape[1], block.var(axis=0).sum() ** -0.5) for block in blocks]
    )
    features = np.hstack(blocks)
    mean = features.mean(axis=0)
    _, singular_values, axes = np.linalg.svd((features - mean) * weights, full_matrices=False)
    matrix = (weights[:, None] * axes.T * (singular_values / singular_values[0]) ** -WHITENING)[
        :, :SHAPE_DIMENSIONS
    ]
    # The last row is the offset.
    np.save(path, np.vstack([matrix, -mean @ matrix]).astype(np.float16))


if __name__ == "__main__":
    main(sys.argv[1])
