"""Tests of the thread limits of NumPy and FAISS."""

from concurrent.futures import ThreadPoolExecutor

import faiss
from threadpoolctl import threadpool_info


def test_thread_limits_after_concurrent_adds_are_restored(index, generate_blobs):
    index.add(generate_blobs(20))
    expected_limits = threadpool_info(), faiss.omp_get_max_threads()
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(index.add, [generate_blobs(200)] * 8))
    assert index.search(1)
    assert (threadpool_info(), faiss.omp_get_max_threads()) == expected_limits
