"""Nearest-neighbor search: FAISS selects candidates, and their stored vectors rank them."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import faiss
import numpy as np

from retrieval.search.faiss_cache import load_faiss_index, save_faiss_index
from retrieval.storage.conditions import Condition
from retrieval.storage.shape_store import Commit, ShapeStore

logger = logging.getLogger(__name__)

# Up to this many shapes, the search is exhaustive and the FAISS index is not saved.
_EXACT_SEARCH_MAX_SHAPES = 100_000
# The FAISS file is saved again when it lacks this many shapes. A reader adds fewer quickly.
_SAVE_INTERVAL_SHAPES = 10_000
# If at most this many shapes satisfy a filter, all of them are compared without FAISS.
_BRUTE_FORCE_MAX_ROWS = 2_000
_MIN_CANDIDATE_COUNT = 64
_TRAINING_VECTORS_PER_LIST = 48
_NO_COMMIT = Commit(number=-1, token=0, last_id=0, size=0)


class Neighbors(NamedTuple):
    """The result of a nearest-neighbor search, in order of increasing distance.

    Attributes:
        ids: `(count,)` shape ids.
        vectors: `(count, dimensions)` descriptor vectors.
        distances: `(count,)` L2 distances to the query.
    """

    ids: np.ndarray
    vectors: np.ndarray
    distances: np.ndarray


def uses_exact_search(shape_count: int) -> bool:
    """Test whether an index of `shape_count` shapes is searched exhaustively."""
    return shape_count <= _EXACT_SEARCH_MAX_SHAPES


class AnnIndex:
    """An approximate nearest-neighbor (ANN) index that is synchronized with a store.

    The FAISS index is append-only. Deleted shapes remain in it until it is rebuilt, and are
    filtered out when their vectors are read from the store.

    Args:
        store: The store whose vectors are indexed.
    """

    def __init__(self, store: ShapeStore) -> None:
        self._store = store
        self._faiss_index: faiss.Index = None
        self._commit = _NO_COMMIT
        # The number of shapes when the quantizer was trained, or 0 for an exact index.
        self._trained_size = 0
        self._unsaved_count = 0
        # The most recent filter condition, and the ids that satisfy it.
        self._filter_cache: tuple[Condition | None, np.ndarray] | None = None

    @contextmanager
    def synchronized_transaction(self) -> Iterator[None]:
        """Open a read transaction, and update the FAISS index to the snapshot that it reads."""
        with self._store.lock:
            # Load before the transaction starts, so that the file is not newer than the snapshot.
            if self._faiss_index is None and (cached := load_faiss_index(self._store.directory)):
                self._faiss_index, self._commit, self._trained_size = cached
            with self._store.read_transaction():
                latest_commit = self._store.get_latest_commit()
                if latest_commit != self._commit:
                    try:
                        self._sync_with_store(latest_commit)
                    except BaseException:
                        # Repeating a partial update would add some shapes twice.
                        self._faiss_index, self._commit = None, _NO_COMMIT
                        raise
                yield

    def find_neighbors(
        self, query: np.ndarray, neighbor_count: int, condition: Condition | None
    ) -> Neighbors:
        """Find the shapes nearest to a vector. Call this inside `synchronized_transaction`.

        Args:
            query: A float32 vector of shape `(dimensions,)`.
            neighbor_count: The minimum number of results, if that many satisfy `condition`.
            condition: The filter that the results must satisfy.
        """
        if self._faiss_index is None:
            vectors = np.empty((0, len(query)), np.float32)
            return Neighbors(np.empty(0, np.int64), vectors, np.empty(0))
        # Quantized distances are approximate, so extra candidates are fetched and ranked exactly.
        extra_count = min(3 * neighbor_count, 100) + neighbor_count // 4
        candidate_count = max(_MIN_CANDIDATE_COUNT, neighbor_count + extra_count)
        ids = self._search_faiss(query, candidate_count)
        ids, vectors = self._store.get_vectors(ids, condition)
        if len(ids) < max(neighbor_count, candidate_count // 2):
            ids = self._search_prefiltered(query, candidate_count, condition)
            ids, vectors = self._store.get_vectors(ids)
        distances = np.linalg.norm(vectors.reshape(-1, len(query)) - query, axis=1)
        order = np.lexsort((ids, distances))
        return Neighbors(ids[order], vectors[order], distances[order])

    def sample_vectors(self, ids: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a deterministic random sample of `ids` in ascending order, and their vectors."""
        sample_ids = np.random.default_rng(0).choice(ids, min(max_count, len(ids)), replace=False)
        return self._store.get_vectors(np.sort(sample_ids))

    def _sync_with_store(self, latest_commit: Commit) -> None:
        self._filter_cache = None
        last_indexed_id = self._commit.last_id
        if self._needs_rebuild(latest_commit):
            self._faiss_index, last_indexed_id = None, 0
            self._trained_size = 0 if uses_exact_search(latest_commit.size) else latest_commit.size
            if self._trained_size:
                logger.info("Building the search index of %s shapes.", f"{latest_commit.size:,}")
                self._faiss_index = self._train_ivf_index(latest_commit.size)
                self._unsaved_count = _SAVE_INTERVAL_SHAPES  # Always save a newly trained index.
        for ids, vectors in self._store.iterate_vectors(after_id=last_indexed_id):
            if self._faiss_index is None:
                self._faiss_index = faiss.index_factory(vectors.shape[1], "IDMap,Flat")
            self._faiss_index.add_with_ids(vectors, ids)
            self._unsaved_count += len(ids)
        self._commit = latest_commit
        if self._trained_size and self._unsaved_count >= _SAVE_INTERVAL_SHAPES:
            save_faiss_index(
                self._store.directory, self._faiss_index, latest_commit, self._trained_size
            )
            self._unsaved_count = 0

    def _needs_rebuild(self, latest_commit: Commit) -> bool:
        if self._faiss_index is None or not self._store.has_commit(self._commit):
            return True
        entry_count = self._faiss_index.ntotal + latest_commit.last_id - self._commit.last_id
        if entry_count > 1.5 * latest_commit.size:  # Over a third of the entries are deleted.
            return True
        if self._trained_size:
            return uses_exact_search(latest_commit.size) or entry_count > 2 * self._trained_size
        return not uses_exact_search(latest_commit.size)

    def _train_ivf_index(self, shape_count: int) -> faiss.Index:
        """Train an empty IVF-PQ index with 4 bits for every two dimensions of a residual."""
        list_count = 2 ** round(np.log2(shape_count) / 2)
        sample_size = _TRAINING_VECTORS_PER_LIST * list_count
        _, vectors = self.sample_vectors(self._store.find_ids(), sample_size)
        padded_dimensions = math.ceil(vectors.shape[1] / 16) * 16
        description = f"RR{padded_dimensions},IVF{list_count},PQ{padded_dimensions // 2}x4fsr"
        faiss_index = faiss.index_factory(vectors.shape[1], description)
        faiss.extract_index_ivf(faiss_index).cp.niter = 8
        faiss_index.train(vectors)
        return faiss_index

    def _search_prefiltered(
        self, query: np.ndarray, candidate_count: int, condition: Condition | None
    ) -> np.ndarray:
        """Select candidate ids from only the shapes that exist and satisfy `condition`."""
        if self._filter_cache is None or self._filter_cache[0] != condition:
            self._filter_cache = condition, self._store.find_ids(condition)
        _, allowed_ids = self._filter_cache
        if len(allowed_ids) <= max(_BRUTE_FORCE_MAX_ROWS, candidate_count):
            return allowed_ids
        is_allowed = np.zeros(self._commit.last_id + 1, bool)
        is_allowed[allowed_ids] = True
        selector = faiss.IDSelectorBitmap(np.packbits(is_allowed, bitorder="little"))
        probe_factor = self._faiss_index.ntotal / len(allowed_ids)
        ids = self._search_faiss(query, candidate_count, probe_factor, selector)
        if len(ids) < candidate_count:  # The allowed shapes are in lists far from the query.
            ids = self._search_faiss(query, candidate_count, np.inf, selector)
        return ids if len(ids) >= candidate_count else allowed_ids

    def _search_faiss(
        self,
        query: np.ndarray,
        candidate_count: int,
        probe_factor: float = 1,
        selector: faiss.IDSelector = None,
    ) -> np.ndarray:
        """Return sorted candidate ids. `probe_factor` multiplies the number of probed lists."""
        entry_count = self._faiss_index.ntotal
        parameters = faiss.SearchParameters(sel=selector)
        if self._trained_size:
            list_count = faiss.extract_index_ivf(self._faiss_index).nlist
            probe_fraction = max(2 / list_count**0.5, 16 * candidate_count / entry_count)
            probe_count = int(list_count * min(probe_fraction * probe_factor, 1))
            parameters = faiss.SearchParametersIVF(sel=selector, nprobe=probe_count)
        result_count = min(candidate_count, entry_count)
        _, ids = self._faiss_index.search(query[None], result_count, params=parameters)
        return np.sort(ids[ids >= 0])
