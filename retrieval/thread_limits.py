"""Single-threaded execution of small matrix operations.

The thread pools of NumPy, FAISS and a model each busy-wait after their work. When they alternate
on a few cores, a query is four times slower than on one thread.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import faiss
from threadpoolctl import ThreadpoolController

_blas_limit_lock = threading.Lock()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(threading_layer="pthreads")


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit FAISS and NumPy's BLAS to one thread, and restore both limits on exit."""
    with ExitStack() as exit_stack:
        # The FAISS limit is thread-local.
        exit_stack.callback(faiss.omp_set_num_threads, faiss.omp_get_max_threads())
        faiss.omp_set_num_threads(1)
        # The BLAS limit is process-wide, so only the thread that holds the lock sets and restores
        # it. Another thread would save the temporary limit as the value to restore.
        if _blas_limit_lock.acquire(blocking=False):
            exit_stack.callback(_blas_limit_lock.release)
            exit_stack.enter_context(_get_blas_controller().limit(limits=1))
        yield
