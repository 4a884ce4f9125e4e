"""The search pipeline for one query: candidate selection, ranking and alignment."""

from dataclasses import dataclass

import numpy as np

from keras_ese.errors import ConfigError
from retrieval.descriptors.alignment import align_polygons, compute_normalized_ious
from retrieval.descriptors.descriptor import SHAPE_DIMENSIONS, Descriptor
from retrieval.records import Match
from retrieval.search.ann_index import AnnIndex, Neighbors
from retrieval.search.reranking import (
    ALIGNMENT_CANDIDATE_COUNT,
    GRAPH_CANDIDATE_COUNT,
    compute_alignment_factors,
    compute_diffusion_distances,
)
from retrieval.storage.conditions import Condition
from retrieval.storage.shape_store import ShapeStore
from retrieval.thread_limits import limit_to_one_thread

MAX_MATCH_COUNT = 20_000
# For the coefficients descriptor, at least this many candidates are ranked by IoU with the query.
_IOU_CANDIDATE_COUNT = 200
# Rounding errors alone can cause a distance up to this value.
_DISTANCE_TOLERANCE = 0.003


@dataclass(frozen=True)
class Searcher:
    """The search options that apply to every query of a batch.

    Attributes:
        store: The store that contains the shapes.
        ann_index: The nearest-neighbor index of `store`.
        descriptor: The descriptor of the stored vectors.
        k: The maximum number of matches for each query.
        condition: The filter that the matches must satisfy.
        rerank: Whether to re-rank by graph diffusion and alignment.
        max_distance: The maximum distance of a match.

    Raises:
        ConfigError: If `k` or `max_distance` is out of range.
    """

    store: ShapeStore
    ann_index: AnnIndex
    descriptor: Descriptor
    k: int
    condition: Condition | None
    rerank: bool
    max_distance: float

    def __post_init__(self) -> None:
        if not isinstance(self.k, int | np.integer) or self.k < 1:
            raise ConfigError(f"`k` must be a positive integer. Received: k={self.k!r}.")
        if not self.max_distance >= 0:  # This form also rejects NaN.
            raise ConfigError(
                f"`max_distance` must be 0 or greater. Received: max_distance={self.max_distance}."
            )

    @limit_to_one_thread()
    def find_matches(
        self, polygon: np.ndarray, area: float, unit: str, vector: np.ndarray
    ) -> list[Match]:
        """Search for one query. Call this inside `ann_index.synchronized_transaction`.

        Args:
            polygon: The `(point_count, 2)` outline of the query, in pixels.
            area: Its area, in the square of `unit`.
            unit: The unit of the query's pixel size.
            vector: Its `(dimensions,)` float32 descriptor vector.

        Returns:
            Up to `k` matches, in order of increasing distance.

        Raises:
            ConfigError: If both `k` and the number of stored shapes exceed `MAX_MATCH_COUNT`.
        """
        match_count = min(int(self.k), self.store.get_latest_commit().size)
        if match_count > MAX_MATCH_COUNT:
            raise ConfigError(f"`k` must be at most {MAX_MATCH_COUNT:,}. Received: k={self.k}.")
        candidate_count = max(
            match_count,
            _IOU_CANDIDATE_COUNT if self.descriptor.codec else 0,
            GRAPH_CANDIDATE_COUNT if self.rerank else 0,
        )
        candidates = self.ann_index.find_neighbors(vector, candidate_count, self.condition)
        if not len(candidates.ids):
            return []
        candidates = self._rank_candidates(polygon, vector, candidates)
        distances = candidates.distances
        if self.rerank:
            distances = self._compute_reranked_distances(polygon, vector, candidates)
        indices = distances.argsort(kind="stable")[: self.k]
        indices = indices[distances[indices] <= self.max_distance]
        return self._build_matches(polygon, area, unit, candidates.ids[indices], distances[indices])

    def _rank_candidates(
        self, polygon: np.ndarray, vector: np.ndarray, candidates: Neighbors
    ) -> Neighbors:
        """Sort `candidates` by the descriptor's distance, with the query itself first."""
        ids, vectors, distances = candidates
        if self.descriptor.codec:
            distances = 1 - compute_normalized_ious(polygon, self.store.get_outlines(ids))
            if "size" in self.descriptor.sensitive_to:
                distances = np.hypot(distances, vectors[:, -1] - vector[-1])
        # A stored query must precede other objects of the same shape, so its sort key is -1.
        tied_indices = np.flatnonzero(distances < _DISTANCE_TOLERANCE)
        query_points = polygon.astype(np.float32)
        tied_outlines = self.store.get_outlines(ids[tied_indices])
        is_query = [np.array_equal(outline, query_points) for outline in tied_outlines]
        distances[tied_indices[np.array(is_query, bool)]] = -1
        order = distances.argsort(kind="stable")
        return Neighbors(ids[order], vectors[order], distances[order].clip(0))

    def _compute_reranked_distances(
        self, polygon: np.ndarray, vector: np.ndarray, candidates: Neighbors
    ) -> np.ndarray:
        ids, vectors, distances = candidates
        graph_distances = compute_diffusion_distances(
            vector, vectors[:GRAPH_CANDIDATE_COUNT], distances[:GRAPH_CANDIDATE_COUNT]
        )
        if not self.descriptor.codec:  # With a codec, the distances already compare outlines.
            indices = graph_distances.argsort()[:ALIGNMENT_CANDIDATE_COUNT]
            residuals = align_polygons(polygon, self.store.get_outlines(ids[indices])).residuals
            # Alignment removes size and pose, so add back the dimensions for `sensitive_to`.
            pose_differences = (vectors[indices] - vector)[:, SHAPE_DIMENSIONS:]
            residuals = np.hypot(residuals, np.linalg.norm(pose_differences, axis=1))
            graph_distances[indices] *= compute_alignment_factors(residuals)
        # The offset keeps the candidates outside the graph after those in it.
        remaining_distances = graph_distances.max() + distances[GRAPH_CANDIDATE_COUNT:]
        return np.concatenate([graph_distances, remaining_distances])

    def _build_matches(
        self, polygon: np.ndarray, area: float, unit: str, ids: np.ndarray, distances: np.ndarray
    ) -> list[Match]:
        shapes = self.store.get_shapes(ids)
        alignment = align_polygons(polygon, [shape.polygon for shape in shapes])
        rows = zip(shapes, distances, alignment.angles, alignment.mirrored, strict=True)
        return [
            Match(
                **vars(shape),
                distance=float(distance),
                angle=round(float(angle), 2) + 0.0,  # Adding 0.0 converts -0.0 to 0.0.
                mirrored=bool(mirrored),
                size_ratio=float(shape.area / area) ** 0.5 if shape.unit == unit else None,
            )
            for shape, distance, angle, mirrored in rows
        ]
