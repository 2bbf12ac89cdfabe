"""Compare a compact model with CatBoost in file size, throughput and latency."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.estimators.compact import CompactClassifier
from tabgrow.research.benchmark.baselines.classical import build_catboost
from tabgrow.research.benchmark.markdown import format_frame
from tabgrow.research.benchmark.speed.scale import make_synthetic_table
from tabgrow.research.benchmark.speed.server_load import measure_server
from tabgrow.research.benchmark.speed.timing import run_timed, time_call, time_python_process

TRAIN_ROW_COUNT = 10_000
BATCH_ROW_COUNT = 100_000
REQUEST_COUNT = 100_000
CATEGORICAL_COLUMN_COUNTS = {"20 numeric columns": 0, "15 numeric, 5 categorical": 5}
COLD_START_REPEATS = 5
CATBOOST_SCRIPT = (
    "import catboost, pandas\n"
    "model = catboost.CatBoostClassifier().load_model('baseline')\n"
    "pandas.DataFrame(model.predict_proba(pandas.read_csv('single.csv'))).to_csv('out.csv')"
)


def benchmark_deployment(row_fraction: float, thread_count: int) -> str:
    """Return a Markdown table with a column for a numeric table and one for a mixed table."""
    columns = {}
    for title, categorical_count in CATEGORICAL_COLUMN_COUNTS.items():
        with tempfile.TemporaryDirectory() as directory:
            columns[title] = _measure_deployment(
                categorical_count, row_fraction, Path(directory), thread_count
            )
    return format_frame("Compact / CatBoost", pd.DataFrame(columns))


def _measure_deployment(
    categorical_count: int, row_fraction: float, directory: Path, thread_count: int
) -> dict[str, str]:
    """Return formatted measurements by label, as "compact / CatBoost" where both apply."""
    X, y = _make_table(round(TRAIN_ROW_COUNT * row_fraction), categorical_count, seed=0)
    batch, _ = _make_table(round(BATCH_ROW_COUNT * row_fraction), categorical_count, seed=1)
    single_row = batch[:1]
    records = batch[:1000].to_dict("records")

    teacher = TabGrowClassifier(n_jobs=thread_count).fit(X, y)
    compact_model, distill_seconds = run_timed(teacher.compact)
    assert isinstance(compact_model, CompactClassifier)
    baseline = build_catboost(X, thread_count, is_regression=False).fit(X, y)[-1]
    compact_path, baseline_path = directory / "compact", directory / "baseline"
    compact_model.save(compact_path)
    baseline.save_model(str(baseline_path))
    single_row.to_csv(directory / "single.csv", index=False)

    def time_predictions(
        compact_input: object, baseline_input: object, repeat_count: int, unit_seconds: float
    ) -> str:
        durations = [
            time_call(partial(compact_model.predict_proba, compact_input), repeat_count),
            time_call(partial(baseline.predict_proba, baseline_input), repeat_count),
        ]
        return " / ".join(f"{seconds / unit_seconds:.3g}" for seconds in durations)

    time_latencies = partial(time_predictions, repeat_count=201, unit_seconds=1e-3)
    file_kilobytes = [path.stat().st_size // 1000 for path in (compact_path, baseline_path)]
    return {
        f"Distillation from {len(X):,} rows, s": f"{distill_seconds:.0f}",
        "File, kB": " / ".join(f"{size:,}" for size in file_kilobytes),
        f"{len(batch):,} rows of a DataFrame, s": time_predictions(
            batch, batch, repeat_count=5, unit_seconds=1
        ),
        "One row of a DataFrame, ms": time_latencies(single_row, single_row),
        "One row of Python values, ms": time_latencies(records[:1], [list(records[0].values())]),
        "One row from a cold start, s": _time_cold_starts(directory),
        **measure_server(compact_path, records, round(REQUEST_COUNT * row_fraction)),
    }


def _time_cold_starts(directory: Path) -> str:
    commands = ["-m tabgrow predict compact single.csv -o out.csv".split(), ["-c", CATBOOST_SCRIPT]]
    return " / ".join(
        f"{time_python_process(arguments, directory, COLD_START_REPEATS):.2f}"
        for arguments in commands
    )


def _make_table(
    row_count: int, categorical_count: int, seed: int
) -> tuple[pd.DataFrame, np.ndarray]:
    table, y = make_synthetic_table(row_count, seed)
    X = table.to_pandas()
    for name in X.columns[3 : 3 + categorical_count]:
        X[name] = "level " + (3 * X[name]).round().astype(int).astype(str)
    return X, y
