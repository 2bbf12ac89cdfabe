"""Measure time and memory on large synthetic tables. Each case runs in a separate process."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.io.predictions import build_prediction_table
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.reading import read_labelled_table, read_query_blocks
from tabgrow.io.tables.writing import write_table
from tabgrow.research.benchmark.markdown import format_table
from tabgrow.research.benchmark.measure import (
    compute_classification_error,
    get_peak_memory_mib,
    run_in_subprocess,
)
from tabgrow.research.benchmark.speed.timing import run_timed, time_call

COLUMN_COUNT = 20
ROWS_PER_BLOCK = 25_000
TEST_ROW_COUNT = 20_000
STREAMING_MODEL_ROWS = 250  # few, so that file I/O dominates the time
# The documented settings. With Dask's defaults, the allocator returns each matrix to the system.
WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}

type ResultRows = list[tuple[str, str]]  # (label, formatted measurement)


def benchmark_scale(case_names: Sequence[str], row_fraction: float, thread_count: int) -> str:
    """Return a Markdown table of the cases, each run on `row_fraction` of its rows."""
    if unknown_names := [name for name in case_names if name not in CASES]:
        raise ValueError(f"Unknown cases {unknown_names} in --cases. Choose from {list(CASES)}.")
    rows = []
    for name in case_names:
        measure_case, row_counts = CASES[name]
        for row_count in row_counts:
            rows += run_in_subprocess(measure_case, int(row_count * row_fraction), thread_count)
    return format_table([f"{COLUMN_COUNT} columns", "Measured"], rows)


def make_synthetic_table(row_count: int, seed: int) -> tuple[pa.Table, NDArray[np.int64]]:
    """Return normal features, and binary labels from a nonlinear logistic model."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(COLUMN_COUNT, row_count)).round(4)
    logits = 2 * np.sin(2 * x[0]) + x[1] * x[2] + (x[3] > 0.5) + 0.5 * x[4:8].sum(0)
    y = rng.random(row_count) < 1 / (1 + np.exp(-logits))
    return pa.table(list(x), [f"c{index}" for index in range(COLUMN_COUNT)]), y.astype(np.int64)


def _measure_fit(row_count: int, thread_count: int) -> ResultRows:
    model = TabGrowClassifier(n_jobs=thread_count)
    fit_seconds = time_call(partial(model.fit, *make_synthetic_table(row_count, seed=0)))
    peak_mib = get_peak_memory_mib()

    X_test, y_test = make_synthetic_table(TEST_ROW_COUNT, seed=1)
    proba, test_seconds = run_timed(partial(model.predict_proba, X_test))
    auc = 1 - compute_classification_error(y_test, proba)
    X_bulk, _ = make_synthetic_table(row_count // 4, seed=2)
    bulk_seconds = time_call(partial(model.predict_proba, X_bulk))
    result = (
        f"{fit_seconds:.0f} s, {peak_mib:,.0f} MiB; AUC {auc:.4f}; "
        f"{len(X_test) / test_seconds:,.0f} rows per second for {len(X_test):,}, "
        f"{len(X_bulk) / bulk_seconds:,.0f} for {len(X_bulk):,}"
    )
    return [(f"Fit {row_count:,} rows", result)]


def _measure_read(row_count: int, thread_count: int) -> ResultRows:
    with _write_temporary_table(row_count, "csv") as path:
        seconds = time_call(
            lambda: infer_frame_schema(read_labelled_table(path, "target", FileOptions()).frame)
        )
    return [(f"Read and infer the types of {row_count:,} CSV rows", f"{seconds:.2f} s")]


def _measure_stream(row_count: int, thread_count: int) -> ResultRows:
    model = TabGrowClassifier(n_jobs=thread_count)
    model.fit(*make_synthetic_table(STREAMING_MODEL_ROWS, seed=0))
    initial_mib = get_peak_memory_mib()
    added_mib = []  # after each block

    def predict_blocks(path: Path) -> Iterator[pa.Table]:
        for block in read_query_blocks(path, model.columns_, ["target"], FileOptions()):
            yield build_prediction_table(model, *block, ())
            added_mib.append(get_peak_memory_mib() - initial_mib)

    with _write_temporary_table(row_count, "csv") as path:
        seconds = time_call(partial(write_table, path.with_name("out.csv"), predict_blocks(path)))
    result = (
        f"{seconds:.0f} s; {added_mib[len(added_mib) // 5]:.0f} MiB more after a fifth, "
        f"{added_mib[-1]:.0f} at the end"
    )
    return [(f"Stream {row_count:,} CSV rows", result)]


def _measure_cluster(row_count: int, thread_count: int) -> ResultRows:
    from distributed import Client

    from tabgrow.io.cluster import predict_on_cluster

    os.environ.update(WORKER_ENVIRONMENT)
    model = TabGrowClassifier().fit(*make_synthetic_table(1000, seed=0))
    predict_file = partial(predict_on_cluster, model, keep=["target"])
    rows = []
    with (
        _write_temporary_table(row_count, "parquet") as path,
        _write_temporary_table(10, "parquet") as warmup_path,
    ):
        for worker_count in (1, 2):
            with Client(
                n_workers=worker_count, threads_per_worker=1, dashboard_address=None
            ) as client:
                predict_file(warmup_path, path.with_name(f"warmup {worker_count}"), client)
                output_directory = path.with_name(str(worker_count))
                seconds = time_call(partial(predict_file, path, output_directory, client))
            label = f"Predict {row_count:,} rows, single-threaded workers: {worker_count}"
            rows.append((label, f"{row_count / seconds:,.0f} rows per second"))
    return rows


def _measure_explain(row_count: int, thread_count: int) -> ResultRows:
    model = TabGrowClassifier(n_jobs=thread_count).fit(*make_synthetic_table(row_count, seed=0))
    X_query, _ = make_synthetic_table(100, seed=1)
    seconds = time_call(partial(model.explain, X_query))
    return [(f"Explain 100 rows, with {row_count:,} training rows", f"{seconds:.1f} s")]


@contextmanager
def _write_temporary_table(row_count: int, suffix: str) -> Iterator[Path]:
    def make_block(start: int) -> pa.Table:
        X, y = make_synthetic_table(min(ROWS_PER_BLOCK, row_count - start), seed=start + 2)
        return X.append_column("target", pa.array(y))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"table.{suffix}")
        write_table(path, map(make_block, range(0, row_count, ROWS_PER_BLOCK)))
        yield path


# By name: a function of (row_count, thread_count), and the row counts to call it with.
CASES: dict[str, tuple[Callable[[int, int], ResultRows], list[int]]] = {
    "read": (_measure_read, [100_000, 1_000_000]),
    "explain": (_measure_explain, [1000, 10_000]),
    "fit": (_measure_fit, [100_000, 1_000_000]),
    "stream": (_measure_stream, [5_000_000]),
    "cluster": (_measure_cluster, [400_000]),
}
