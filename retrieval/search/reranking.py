"""Re-ranking of search candidates by graph diffusion and by alignment with the query."""

import numpy as np

# The number of candidates in the neighbor graph.
GRAPH_CANDIDATE_COUNT = 500
# The number of best candidates after diffusion that are aligned with the query.
ALIGNMENT_CANDIDATE_COUNT = 100
# The affinity of two shapes is `exp(-(rank_ij + rank_ji) / _RANK_DECAY)`.
_RANK_DECAY = 8
# The probability that a random walk on the graph takes another step.
_DAMPING_FACTOR = 0.85
# An alignment residual below this value indicates a near-duplicate. A higher residual carries
# little information, because the parts of articulated shapes move.
_NEAR_DUPLICATE_RESIDUAL = 0.05


def compute_diffusion_distances(
    query: np.ndarray, vectors: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """Reduce the distances of the candidates that share a graph neighborhood with the query.

    A random walk starts from each shape. Walks from two shapes of one class visit the same nodes,
    even if only a chain of intermediate shapes connects them.

    Args:
        query: The `(dimensions,)` query vector.
        vectors: The `(count, dimensions)` candidate vectors.
        distances: The `(count,)` distances from the query to the candidates.

    Returns:
        The `(count,)` new distances, which are on a different scale than `distances`.
    """
    nodes = np.vstack([query, vectors]) - query
    order = (np.square(nodes).sum(axis=1) - 2 * nodes @ nodes.T).argsort(axis=1)
    ranks = np.empty(order.shape, np.float32)
    np.put_along_axis(ranks, order, np.arange(len(nodes), dtype=np.float32), axis=1)
    # Rank-based affinities need no distance scale, and do not favor hubs that are near all shapes.
    affinities = np.exp(-np.minimum((ranks + ranks.T) / _RANK_DECAY, 15))
    degree_weights = affinities.sum(axis=1) ** -0.5
    transitions = _DAMPING_FACTOR * affinities * degree_weights * degree_weights[:, None]
    visit_counts = np.linalg.inv(np.eye(len(nodes)) - transitions)
    visit_counts /= np.linalg.norm(visit_counts, axis=1, keepdims=True)
    similarities = (visit_counts[1:] @ visit_counts[0]).clip(1e-12, 1)
    return np.cbrt(distances * np.log(similarities) ** 2)


def compute_alignment_factors(residuals: np.ndarray) -> np.ndarray:
    """Map alignment residuals to distance factors: 0 for a duplicate, near 1 for a poor fit."""
    return residuals / np.hypot(residuals, _NEAR_DUPLICATE_RESIDUAL)
