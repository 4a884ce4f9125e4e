"""Outlier detection by the mean distance to the nearest neighbors."""

import faiss
import numpy as np

from retrieval.search.ann_index import AnnIndex
from retrieval.storage.conditions import Condition
from retrieval.storage.shape_store import ShapeStore

_NEIGHBOR_COUNT = 5
# Each shape is first compared with a sample of this size. Up to this size, the result is exact.
_SAMPLE_SIZE = 5_000
_BATCH_SIZE = 50_000


def find_outliers(
    store: ShapeStore, ann_index: AnnIndex, outlier_count: int, condition: Condition | None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the shapes with the highest mean distance to their nearest neighbors.

    Call this inside `ann_index.synchronized_transaction`.

    Args:
        store: The store that contains the shapes.
        ann_index: The nearest-neighbor index of `store`.
        outlier_count: The maximum number of results.
        condition: The filter that both the outliers and their neighbors must satisfy.

    Returns:
        The `(count,)` ids and the `(count,)` mean distances, in order of decreasing distance.
    """
    ids = store.find_ids(condition)
    neighbor_count = min(_NEIGHBOR_COUNT, len(ids) - 1)
    if neighbor_count < 1:
        return ids[:0], np.empty(0)
    sample_ids, sample_vectors = ann_index.sample_vectors(ids, _SAMPLE_SIZE)
    upper_bounds = []
    for batch_ids in np.array_split(ids, 1 + len(ids) // _BATCH_SIZE):
        _, vectors = store.get_vectors(batch_ids)
        squared_distances, _ = faiss.knn(vectors, sample_vectors, neighbor_count + 1)
        distances = np.sqrt(squared_distances.clip(0))
        # A shape in the sample is its own nearest neighbor, which is excluded.
        is_sampled = np.isin(batch_ids, sample_ids)[:, None]
        upper_bounds.append(np.where(is_sampled, distances[:, 1:], distances[:, :-1]).mean(axis=1))
    # Distances to a sample can only overestimate, so the outliers have some of the highest bounds.
    candidate_indices = np.argsort(-np.concatenate(upper_bounds))[: 500 + 5 * outlier_count]
    candidate_ids, candidate_vectors = store.get_vectors(ids[candidate_indices])
    mean_distances = []
    for vector in candidate_vectors:
        neighbors = ann_index.find_neighbors(vector, neighbor_count + 1, condition)
        mean_distances.append(neighbors.distances[1 : neighbor_count + 1].mean())
    scores = np.array(mean_distances)
    order = np.argsort(-scores, kind="stable")[:outlier_count]
    return candidate_ids[order], scores[order]
