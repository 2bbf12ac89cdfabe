"""Time tabgrow and the baselines on one small table, in interleaved runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from tabgrow.research.benchmark.markdown import format_table
from tabgrow.research.benchmark.models import get_model_spec
from tabgrow.research.benchmark.speed.timing import time_call

ROW_COUNT = 1000
COLUMN_COUNT = 20
MAX_REPEATED_SECONDS = 20.0  # a model whose first run takes longer is not run again


class _Timing(NamedTuple):
    fit_and_predict_seconds: float
    warm_predict_seconds: float
    single_row_seconds: float


def benchmark_models(
    model_names: Sequence[str], repeat_count: int, row_fraction: float, thread_count: int
) -> str:
    """Return a Markdown table of each model's median timings."""
    row_count = round(row_fraction * ROW_COUNT)
    x, y = make_classification(2 * row_count, COLUMN_COUNT, n_informative=8, random_state=0)
    X = pd.DataFrame(x).add_prefix("c")
    specs = {name: get_model_spec(name) for name in model_names}
    timings: dict[str, list[_Timing]] = {name: [] for name in model_names}
    for name in [*model_names] * repeat_count:
        if timings[name] and sum(timings[name][0]) > MAX_REPEATED_SECONDS:
            continue
        model = specs[name].build_model(X, thread_count, False)
        timings[name].append(_time_model(model, X[:row_count], y[:row_count], X[row_count:]))

    rows = []
    for name, model_timings in timings.items():
        median = _Timing(*np.median(model_timings, axis=0))
        rows.append(
            [
                name,
                f"{median.fit_and_predict_seconds:.2f}",
                f"{row_count / median.warm_predict_seconds:,.0f}",
                f"{1000 * median.single_row_seconds:,.1f}",
            ]
        )
    title = f"{row_count:,} + {row_count:,} rows x {COLUMN_COUNT} columns"
    return format_table([title, "Fit and predict, s", "Warm, rows per second", "One row, ms"], rows)


def _time_model(
    model: Any, X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame
) -> _Timing:
    fit_seconds = time_call(partial(model.fit, X_train, y_train))
    cold_seconds = time_call(partial(model.predict_proba, X_test))
    warm_seconds = time_call(partial(model.predict_proba, X_test))
    repeat_count = 1 if warm_seconds > 1 else 21
    single_row_seconds = time_call(partial(model.predict_proba, X_test[-1:]), repeat_count)
    return _Timing(fit_seconds + cold_seconds, warm_seconds, single_row_seconds)
