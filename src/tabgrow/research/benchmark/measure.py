"""Measure the error, time and memory of one model on one fold of one table."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_all_start_methods, get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import log_loss, roc_auc_score

from tabgrow.analysis.evaluation.metrics import INTERVAL_QUANTILES, compute_regression_metrics
from tabgrow.research.benchmark.baselines.preprocessing import prepare_baseline_columns
from tabgrow.research.benchmark.manifest import read_description
from tabgrow.research.benchmark.models import get_model_spec
from tabgrow.research.benchmark.splits import DEFAULT_VARIANT, Variant, split_rows
from tabgrow.research.benchmark.tables import Indices, read_table
from tabgrow.utils.warning_filters import ignore_all_warnings


@dataclass(frozen=True)
class Measurement:
    """The field names are the keys of a result file. A metric that does not apply is NaN."""

    fit_seconds: float
    predict_seconds: float
    peak_mib: float
    test_rows: int
    error: float = np.nan  # RMSE, 1 - AUC or log loss
    accuracy: float = np.nan
    r2: float = np.nan
    coverage: float = np.nan  # of the 90% interval
    mean_ratio: float = np.nan  # the mean prediction divided by the mean training target


def measure_model(
    table_path: Path,
    model_name: str,
    fold: int,
    thread_count: int,
    model_parameters: dict[str, Any],
    variant: Variant = DEFAULT_VARIANT,
) -> Measurement:
    """Fit and score a model. `peak_mib` is the process's, so call this by `run_in_subprocess`."""
    X, y = read_table(table_path)
    description = read_description(table_path)
    spec = get_model_spec(model_name)
    train_indices, test_indices = split_rows(table_path, y, fold, variant.random_splits)
    if description.group:
        # A baseline could only overfit to an entity column whose test values are all unseen.
        is_uninformative = spec.is_baseline and not _has_common_values(
            X[description.group], train_indices, test_indices
        )
        if is_uninformative or variant.without_entity:
            X = X.drop(columns=description.group)
    if spec.is_baseline:
        X = prepare_baseline_columns(X, train_indices, description)
    X_train, X_test = X.iloc[train_indices], X.iloc[test_indices]
    y_train, y_test = y[train_indices], y[test_indices]

    model = spec.build_model(X_train, thread_count, description.regression)
    model.set_params(**model_parameters)
    with ignore_all_warnings():  # about ignored columns
        fit_start = time.perf_counter()
        model.fit(X_train, y_train)
    predict_start = time.perf_counter()
    if description.regression:
        predictions = _predict_with_interval(model, X_test)
    else:
        predictions = model.predict_proba(X_test)
    predict_end = time.perf_counter()

    if spec.is_timing_only:
        metrics = {}
    elif description.regression:
        metrics = _score_regression(y_train, y_test, predictions)
    else:
        proba = np.zeros((len(y_test), y.max() + 1))
        proba[:, np.unique(y_train)] = predictions  # a class may be absent from the training rows
        metrics = _score_classification(y_test, proba, description.always_log_loss)
    return Measurement(
        fit_seconds=predict_start - fit_start,
        predict_seconds=predict_end - predict_start,
        peak_mib=get_peak_memory_mib(),
        test_rows=len(y_test),
        **metrics,
    )


def compute_classification_error(
    y: NDArray[np.int64], proba: NDArray[np.float64], always_log_loss: bool = False
) -> float:
    """Return 1 - AUC for two classes, and the log loss for more or with `always_log_loss`."""
    if proba.shape[1] == 2 and not always_log_loss:
        return 1 - float(roc_auc_score(y, proba[:, 1]))
    return float(log_loss(y, proba, labels=np.arange(proba.shape[1])))


def get_peak_memory_mib() -> float:
    """Return the peak resident set size of this process."""
    if sys.platform == "win32":  # Windows has no `resource` module
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss / (2**20 if sys.platform == "darwin" else 2**10)  # bytes on macOS, else KiB


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    context = get_context("forkserver" if "forkserver" in get_all_start_methods() else "spawn")
    if context.get_start_method() == "forkserver":
        context.set_forkserver_preload([__name__])  # imports pandas once instead of once per job
    with ProcessPoolExecutor(1, mp_context=context) as executor:
        return executor.submit(function, *arguments).result()


def _has_common_values(column: pd.Series, train_indices: Indices, test_indices: Indices) -> bool:
    return bool(column.iloc[test_indices].isin(column.iloc[train_indices]).any())


def _predict_with_interval(model: Any, X: pd.DataFrame) -> NDArray[np.float64]:
    """Return the mean and the interval's bounds, of shape (row, 3). Unsupported bounds are NaN."""
    if hasattr(model, "predict_with_quantiles"):
        return np.column_stack(model.predict_with_quantiles(X, INTERVAL_QUANTILES))
    return np.column_stack([model.predict(X), np.full((len(X), 2), np.nan)])


def _score_classification(
    y: NDArray[np.int64], proba: NDArray[np.float64], always_log_loss: bool
) -> dict[str, float]:
    proba = proba / proba.sum(1, keepdims=True)  # some baselines round to float32
    return {
        "error": compute_classification_error(y, proba, always_log_loss),
        "accuracy": float((proba.argmax(1) == y).mean()),
    }


def _score_regression(
    y_train: NDArray[np.float64], y_test: NDArray[np.float64], predictions: NDArray[np.float64]
) -> dict[str, float]:
    metrics = compute_regression_metrics(y_test, predictions)
    return {
        "error": metrics["rmse"],
        "r2": metrics["r2"],
        "coverage": metrics["coverage_90"] if np.isfinite(predictions).all() else np.nan,
        "mean_ratio": float(predictions[:, 0].mean() / (y_train.mean() or np.nan)),
    }
