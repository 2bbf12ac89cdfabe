"""Limit the calling thread's PyTorch thread count, and run jobs on a thread pool.

`torch.set_num_threads` sets the count of the calling thread, and also a process-wide default that
any other thread copies at its first PyTorch operation and then keeps. This module changes only the
former.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from numbers import Integral
from typing import Any, overload

import joblib
import torch

MAX_WORKERS = 16  # each worker keeps one context's matrices in memory

# A symbol lookup here also searches PyTorch's OpenMP and MKL, except on Windows.
_TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
_DEFAULT_COUNT_LOCK = threading.Lock()


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Set the calling thread's PyTorch thread count in this block.

    None keeps the current count. As in scikit-learn, -1 means all cores and -2 all but one.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}.")
    previous_count = _get_thread_count()
    if n_jobs is not None:
        # joblib counts only the cores that CPU affinity and quotas allow.
        thread_count = n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)
        _set_thread_count(int(thread_count))
    try:
        yield
    finally:
        _set_thread_count(previous_count)


@overload
def parallel_map[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], *, max_workers: int | None = None
) -> list[Result]: ...
@overload
def parallel_map[Job, Result, Collected](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    collect: Callable[[Result, int], Collected],
    max_workers: int | None = None,
) -> list[Collected]: ...
def parallel_map[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    collect: Callable[[Result, int], Any] = lambda result, count: result,
    max_workers: int | None = None,
) -> list[Any]:
    """Return `function(job)` for each job, in order, dividing PyTorch's threads among workers.

    On small matrices, one core for each job is faster than all cores for one job at a time.
    Each result passes through `collect` on the calling thread, with the count of results so far.
    Jobs inherit the caller's context variables, and so its warning handler.
    """
    thread_count = _get_thread_count()
    worker_count = min(thread_count, len(jobs), max_workers or MAX_WORKERS)
    if worker_count < 2:
        return [collect(function(job), count) for count, job in enumerate(jobs, 1)]
    context = copy_context()
    threads_per_worker = thread_count // worker_count
    with limit_threads(threads_per_worker):
        pool = ThreadPoolExecutor(
            worker_count, initializer=lambda: _set_thread_count(threads_per_worker)
        )
        try:
            results = pool.map(lambda job: context.copy().run(function, job), jobs)
            return [collect(result, count) for count, result in enumerate(results, 1)]
        finally:
            pool.shutdown(cancel_futures=True)


def _get_thread_count() -> int:
    """Return the calling thread's count. A thread's first call copies the process-wide default."""
    with _DEFAULT_COUNT_LOCK:
        return torch.get_num_threads()


def _set_thread_count(thread_count: int) -> None:
    """Make the thread-local calls of `torch.set_num_threads` (ATen/ParallelOpenMP.cpp)."""
    if _get_thread_count() == thread_count:
        return
    has_mkl = torch.backends.mkl.is_available()
    if hasattr(_TORCH_LIBRARY, "MKL_Set_Num_Threads_Local" if has_mkl else "omp_set_num_threads"):
        _TORCH_LIBRARY.omp_set_num_threads(thread_count)
        if has_mkl:
            _TORCH_LIBRARY.MKL_Set_Num_Threads_Local(thread_count)
            _TORCH_LIBRARY.MKL_Set_Dynamic(0)  # or MKL resizes the OpenMP pool for each call
        return
    # Without those symbols, a temporary thread reads the default and restores it immediately.
    # A thread of the user's that first uses PyTorch in that instant still copies the wrong count.
    with _DEFAULT_COUNT_LOCK, ThreadPoolExecutor(1) as pool:
        default_count = pool.submit(torch.get_num_threads).result()
        torch.set_num_threads(thread_count)
        pool.submit(torch.set_num_threads, default_count).result()
