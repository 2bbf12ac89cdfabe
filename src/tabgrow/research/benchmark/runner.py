"""Plan the jobs of a benchmark, and run those that have no cached result."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tabgrow.research.benchmark.manifest import (
    FIRST_SPLIT_SUITES,
    read_description,
    read_recorded_errors,
)
from tabgrow.research.benchmark.measure import measure_model, run_in_subprocess
from tabgrow.research.benchmark.models import get_model_spec
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.benchmark.splits import DEFAULT_VARIANT, Variant, read_stored_splits
from tabgrow.research.benchmark.tables import FOLD_COUNT

MAX_QUICK_ROWS = 6000
MAX_QUICK_COLUMNS = 100


@dataclass(frozen=True)
class Job:
    table_path: Path
    model_name: str
    fold: int
    model_parameters: dict[str, Any] = field(default_factory=dict)  # passed to `set_params`
    variant: Variant = DEFAULT_VARIANT
    recorded_errors: dict[str, float] = field(default_factory=dict)  # for comparison, by model


def find_tables(directory: Path, suites: Sequence[str]) -> list[Path]:
    """Return the Parquet files of each suite. `SUITE/NAME` selects a single table."""
    table_paths = []
    for suite in suites:
        if (table_path := directory / f"{suite}.parquet").is_file():
            table_paths.append(table_path)
        elif suite_paths := sorted((directory / suite).glob("*.parquet")):
            table_paths += suite_paths
        else:
            raise ValueError(f"There are no Parquet files in {directory / suite}. Check --suites.")
    return table_paths


def plan_jobs(
    table_paths: Sequence[Path],
    model_names: Sequence[str],
    is_quick: bool = False,
    fold_count: int | None = None,
    variant: Variant = DEFAULT_VARIANT,
) -> list[Job]:
    """Return a job per table, fold and model. A quick run has one fold of the smaller tables."""
    for name in model_names:
        get_model_spec(name)  # raises for an unknown name before any job runs
    if fold_count is not None and not 1 <= fold_count <= FOLD_COUNT:
        raise ValueError(f"--folds must be from 1 to {FOLD_COUNT}, but got {fold_count}.")
    if is_quick:
        table_paths = [path for path in table_paths if _is_small_table(path)]
        fold_count = fold_count or 1
    return [
        Job(path, name, fold, variant=variant, recorded_errors=recorded_errors)
        for path in table_paths
        for fold, recorded_errors in enumerate(_plan_folds(path, fold_count, variant))
        for name in model_names
    ]


def run_job(job: Job, cache: ResultCache, thread_count: int) -> dict[str, Any]:
    """Return a record with the job's names, its `Measurement` and its recorded errors."""
    path = job.table_path

    def compute_result() -> dict[str, Any]:
        arguments = path, job.model_name, job.fold, thread_count, job.model_parameters, job.variant
        return asdict(run_in_subprocess(measure_model, *arguments))

    splits = read_stored_splits(path)
    split_hash = None if splits is None else hashlib.sha256(splits[job.fold].tobytes()).hexdigest()
    settings = thread_count, job.model_parameters, job.variant, read_description(path), split_hash
    package = get_model_spec(job.model_name).package
    name = f"{job.model_name}.{job.fold}"
    is_published_split = job.fold == 0 and job.variant == DEFAULT_VARIANT and splits is not None
    return {
        "suite": path.parent.name,
        "table": path.stem,
        "model": job.model_name,
        **cache.get_or_compute(path, name, settings, compute_result, package),
        "recorded_errors": job.recorded_errors,
        "is_published_split": is_published_split,
    }


def _is_small_table(path: Path) -> bool:
    metadata = pq.read_metadata(path)
    return metadata.num_rows <= MAX_QUICK_ROWS and metadata.num_columns <= MAX_QUICK_COLUMNS


def _plan_folds(path: Path, fold_count: int | None, variant: Variant) -> list[dict[str, float]]:
    """Return, for each fold to run, the recorded errors that it can be compared with."""
    if (splits := read_stored_splits(path)) is None:
        available_count = FOLD_COUNT
        default_count = _get_default_fold_count(pq.read_metadata(path).num_rows)
    else:
        available_count = default_count = len(splits)
    fold_count = min(fold_count or default_count, available_count)

    # A recorded error is comparable only if the run includes all splits that it was measured on.
    recorded_count = 1 if path.parent.name in FIRST_SPLIT_SUITES else available_count
    is_comparable = fold_count >= recorded_count and not variant.random_splits
    recorded_errors = read_recorded_errors(path) if is_comparable else {}
    return [recorded_errors if fold < recorded_count else {} for fold in range(fold_count)]


def _get_default_fold_count(row_count: int) -> int:
    """A smaller table needs more folds for the same standard error."""
    if row_count < 1000:
        return FOLD_COUNT
    return 3 if row_count < 5000 else 1
