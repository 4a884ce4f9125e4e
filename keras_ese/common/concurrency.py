"""Thread limits, and prefetching to overlap I/O with computation."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def get_thread_limit() -> int:
    """Return `OMP_NUM_THREADS` if it is a positive number, else the size of the CPU affinity."""
    # OpenMP takes one number for each nesting level.
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(value) if value.isdecimal() else 0) or os.process_cpu_count() or 1


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], buffer_size: int = 2, thread_count: int = 1
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed ahead on background threads.

    Args:
        function: The function to apply. Its exception is raised when its result is due.
        items: The inputs, which are consumed lazily.
        buffer_size: The maximum number of results that are computed ahead of the consumer.
        thread_count: The number of background threads.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=buffer_size)
