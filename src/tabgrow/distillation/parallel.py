"""Predict a large batch in chunks, on a thread pool.

NumPy's element-wise operations use one core, and the student's matrices are too small for BLAS to
divide well. So each thread takes whole chunks, and BLAS is limited to one thread meanwhile.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from tabgrow.distillation.input_encoding import Floats
from tabgrow.distillation.student import Student
from tabgrow.tasks.predictions import NumpyPrediction

MAX_CHUNK_ROWS = 4096
MAX_WORKERS = 8  # each holds the GIL between NumPy calls

# OpenBLAS has one thread count for the process. Overlapping limits could restore the wrong one.
_BLAS_LIMIT_LOCK = threading.Lock()


def predict_in_parallel(student: Student, x: Floats, n_jobs: int | None) -> NumpyPrediction:
    """Return `student.predict(x)`. Unless `n_jobs` is positive, use as many threads as BLAS.

    A call that overlaps another one does not wait for it, and runs on the calling thread.
    """
    max_threads = max(0, n_jobs or 0)
    is_small = len(x) <= MAX_CHUNK_ROWS and not max_threads
    if is_small or not _BLAS_LIMIT_LOCK.acquire(blocking=False):
        return student.predict(x)
    try:
        predictions = _predict_chunks(student, x, max_threads or _get_blas_thread_count())
    finally:
        _BLAS_LIMIT_LOCK.release()
    return type(predictions[0]).from_predictions(lambda *parts: np.concat(parts), *predictions)


def _predict_chunks(student: Student, x: Floats, max_threads: int) -> list[Any]:
    chunks = np.split(x, range(MAX_CHUNK_ROWS, len(x), MAX_CHUNK_ROWS))
    worker_count = min(max_threads, len(chunks), MAX_WORKERS)
    limit_blas = partial(_load_blas_controller().limit, limits=1)
    with limit_blas():
        if worker_count == 1:
            return [student.predict(chunk) for chunk in chunks]
        # MKL's limit is thread-local, so each worker sets it too.
        with ThreadPoolExecutor(worker_count, initializer=limit_blas) as pool:
            return list(pool.map(student.predict, chunks))


def _get_blas_thread_count() -> int:
    """The count follows variables such as OMP_NUM_THREADS, which joblib and Dask set."""
    thread_counts = [library["num_threads"] for library in _load_blas_controller().info()]
    return min(thread_counts, default=os.process_cpu_count() or 1)


@cache
def _load_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # small batches do not need it

    return ThreadpoolController().select(user_api="blas")
