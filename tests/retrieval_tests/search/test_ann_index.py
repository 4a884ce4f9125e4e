"""Tests of the compressed FAISS index and its cache file."""

import shutil

import numpy as np
import pytest

from retrieval import Filter, ShapeIndex
from retrieval.search import ann_index
from retrieval.search.faiss_cache import CACHE_FILENAME, load_faiss_index

NO_FILTER = Filter()


@pytest.fixture
def low_compression_threshold(monkeypatch):
    monkeypatch.setattr(ann_index, "_EXACT_SEARCH_MAX_SHAPES", 1500)
    monkeypatch.setattr(ann_index, "_SAVE_INTERVAL_SHAPES", 500)
    monkeypatch.setattr(ann_index, "_BRUTE_FORCE_MAX_ROWS", 100)


@pytest.fixture
def compressed_index_path(tmp_path, generate_blobs, low_compression_threshold):
    """A closed, compressed index in which row `i` of `generate_blobs(2000)` has id `i + 1`."""
    with ShapeIndex(tmp_path / "compressed") as index:
        for part_index, polygons in enumerate(np.split(generate_blobs(2000), 10)):
            index.add(polygons, f"part {part_index}", scores=np.arange(200) / 200)
    return tmp_path / "compressed"


def compute_recall(index, where=NO_FILTER):
    """Compute recall@10 against brute-force search, with the last 20 shapes as queries."""
    allowed_ids, allowed_vectors = index.vectors(where)
    ids, vectors = index.vectors()
    hit_count = 0
    for query_id, query_vector in zip(ids[-20:], vectors[-20:], strict=True):
        distances = np.linalg.norm(allowed_vectors - query_vector, axis=1)
        expected_ids = allowed_ids[distances.argsort()[:10]]
        match_ids = [match.id for match in index.search(query_id, where=where)]
        assert len(set(match_ids)) == 10
        hit_count += np.isin(match_ids, expected_ids).sum()
    return hit_count / 200


def test_compressed_index_keeps_recall_after_filters_removals_and_growth(
    compressed_index_path, generate_blobs
):
    cache_path = compressed_index_path / CACHE_FILENAME
    initial_cache = cache_path.read_bytes()
    with ShapeIndex(compressed_index_path) as index:
        assert index.info()["search"] == "compressed"
        for where in (Filter(), Filter(min_score=0.9), Filter(min_score=0.995)):
            assert compute_recall(index, where) > 0.9
        assert len(index.search(1, 5000)) == 2000

        # Remove the query's nearest neighbors, and add shapes that are all far from it.
        index.remove(ids=[match.id for match in index.search(2000, 300)[1:]])
        index.add(generate_blobs(150, seed=1) * [1, 9], "part 0", labels="long")
        assert len(index.search(2000, 100, where=Filter(label="long"))) == 100
        assert len(index.search(2000, 100)) == 100 and compute_recall(index) > 0.9
        assert cache_path.read_bytes() == initial_cache

        # Doubling the size retrains the index.
        index.add(generate_blobs(2200, seed=2), "many")
        assert compute_recall(index) > 0.9
        assert load_faiss_index(compressed_index_path).trained_size == len(index)

        index.remove(["many", "part 1", "part 2"])
        assert index.info()["search"] == "exact" and compute_recall(index) == 1


@pytest.mark.parametrize("corruption", ["missing", "empty", "truncated", "bit_flip", "diverged"])
def test_invalid_faiss_cache_is_rebuilt(compressed_index_path, generate_blobs, corruption):
    cache_path = compressed_index_path / CACHE_FILENAME
    content = bytearray(cache_path.read_bytes())
    if corruption == "missing":
        cache_path.unlink()
    elif corruption == "diverged":
        copy_path = shutil.copytree(compressed_index_path, compressed_index_path.with_name("copy"))
        for seed, path in enumerate([compressed_index_path, copy_path], start=1):
            with ShapeIndex(path) as index:
                index.add(generate_blobs(600, seed))
        shutil.copy(copy_path / CACHE_FILENAME, cache_path)
    else:
        content[len(content) // 2] ^= 1
        length = {"empty": 0, "truncated": 1000, "bit_flip": len(content)}[corruption]
        cache_path.write_bytes(content[:length])
    with ShapeIndex(compressed_index_path) as index:
        assert compute_recall(index) > 0.9
        assert load_faiss_index(compressed_index_path).commit.size == len(index)


def test_compressed_index_of_duplicates_finds_duplicates_and_distinct_shape(
    index, generate_blobs, low_compression_threshold
):
    index.add(generate_blobs(1).repeat(1600, axis=0))
    [distinct_id] = index.add(generate_blobs(1, seed=1))
    assert [match.distance for match in index.search(1, 50)] == [0] * 50
    assert index.search(distinct_id, rerank=True)[0].id == distinct_id
