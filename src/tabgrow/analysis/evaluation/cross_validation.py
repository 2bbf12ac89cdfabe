"""Cross-validate an estimator against a baseline that ignores all columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import Parallel, delayed
from numpy.typing import NDArray
from sklearn.base import clone

from tabgrow.analysis.evaluation.result import Evaluation, Score
from tabgrow.analysis.evaluation.splitting import Fold, find_split_keys, make_folds
from tabgrow.analysis.evaluation.thresholds import Costs, Decision, make_decision, validate_costs
from tabgrow.analysis.explanations.explainer import MIN_IMPORTANCE_ROWS
from tabgrow.analysis.tasks.base import PredictionMatrix, TaskAnalysis
from tabgrow.analysis.tasks.factory import make_task_analysis
from tabgrow.data import exclusions
from tabgrow.data.column_types import Role
from tabgrow.data.frame import Frame, to_frame
from tabgrow.data.labels import NamedLabels
from tabgrow.data.leakage import find_leaking_columns
from tabgrow.data.schema import Schema
from tabgrow.training.base_model import encode_base_rows, warn_of_ignored_columns
from tabgrow.training.batch import read_training_data
from tabgrow.utils.warning_filters import ignore_all_warnings

MAX_IMPORTANCE_ROWS_PER_FOLD = 100


class FoldResult(NamedTuple):
    y: NDArray[Any]  # of the test rows
    predicted: PredictionMatrix
    baseline: PredictionMatrix
    importance: dict[str, float]


def evaluate(
    model: Any,
    X: Any,
    y: Any,
    *,
    folds: int = 5,
    group: str | None = None,
    time: str | None = None,
    random: bool = False,
    costs: Sequence[float] | None = None,
    importance: bool = False,
) -> Evaluation:
    """Cross-validate clones of `model`, and compare them with a constant baseline.

    Without `group`, `time` or `random`, the folds are split by the table's inferred groups if it
    has any, else by its inferred time column, else at random. They run on the active joblib
    backend.

    Parameters
    ----------
    model : TabGrowClassifier or TabGrowRegressor
        The estimator to clone. It is not modified.
    X : table of shape (n_samples, n_features)
        The rows, as in `fit`.
    y : array-like of shape (n_samples,)
        The target.
    folds : int, default=5
        The number of folds, at least 2.
    group : str, default=None
        A column of which no value may occur in both the training and the test rows of a fold.
    time : str, default=None
        A column by which each fold's training rows must be earlier than its test rows.
    random : bool, default=False
        Whether to split at random, even if the table has groups or a time column.
    costs : (float, float), default=None
        For two classes, the costs of a false negative and of a false positive for the minority
        class. The result's `decision` then has the threshold that minimizes the cost.
    importance : bool, default=False
        Whether to compute each column's permutation importance on the test rows.

    Returns
    -------
    evaluation : Evaluation
        The `scores` of the model and of the `baseline`, a `verdict`, and suspected `leaks`.
    """
    frame = to_frame(X)
    model = clone(model)
    roles = _assign_split_roles(model.roles or {}, group, time)
    data, row_indices = read_training_data(frame, y, None, model.target_type, roles)
    data, schema, rows = encode_base_rows(data, frame.names is not None, torch.device("cpu"))
    warn_of_ignored_columns(schema)
    if len(row_indices) < frame.n_rows:
        frame = frame.take(row_indices)
    model.set_params(roles=roles | _ignore_unused_columns(schema) or None)

    analysis = make_task_analysis(data.target)
    labels = analysis.cast_labels(data.y)
    analysis = analysis.detect_imbalance(labels)
    error_costs = None if costs is None else validate_costs(costs)
    if error_costs and analysis.minority_index is None:
        actual = f"{data.target.n_classes} classes" if data.target.n_classes else "numeric values"
        raise ValueError(f"costs needs a target of two classes, but y has {actual}.")

    keys = find_split_keys(schema, rows, group, time, random)
    results: list[FoldResult] = Parallel()(
        delayed(_run_fold)(model, frame, labels, analysis, fold, importance)
        for fold in make_folds(keys, analysis.get_strata(labels), folds)
    )
    model_metrics = [analysis.compute_metrics(result.y, result.predicted) for result in results]
    baseline_metrics = [analysis.compute_metrics(result.y, result.baseline) for result in results]
    return Evaluation(
        n_rows=frame.n_rows,
        split=keys.describe_folds(len(results)),
        scores=_collect_scores(model_metrics),
        baseline=_collect_scores(baseline_metrics),
        leaks=find_leaking_columns(schema, rows.x.numpy(), labels, data.target.regression),
        importance=_average_importance(results),
        y=np.concatenate([result.y for result in results]),
        predicted=np.concatenate([result.predicted for result in results]),
        columns=schema.columns,
        analysis=analysis,
        decision=_make_fold_decision(analysis, results, error_costs) if error_costs else None,
    )


def _assign_split_roles(
    roles: Mapping[str, Role], group_name: str | None, time_name: str | None
) -> dict[str, Role]:
    """Return `roles` with "group" and "time" reassigned to the named columns."""
    overrides: dict[str, Role] = {}
    if group_name is not None:
        overrides[group_name] = "group"
    if time_name is not None:
        overrides[time_name] = "time"
    remaining = {name: role for name, role in roles.items() if role not in overrides.values()}
    return remaining | overrides


def _ignore_unused_columns(schema: Schema) -> dict[str, Role]:
    """Return the role "ignored" for the ID column and for copies of the target.

    A fold may have too few rows to infer the time in its key, or to detect a copy of the target.
    """
    return {
        column.name: "ignored"
        for column in schema.columns
        if column.role == "id" or column.exclusion == exclusions.TARGET_COPY
    }


def _run_fold(
    model: Any,
    frame: Frame,
    y: NDArray[Any],
    analysis: TaskAnalysis,
    fold: Fold,
    with_importance: bool,
) -> FoldResult:
    y_train = y[fold.train_indices]
    y_test = y[fold.test_indices]
    baseline = np.tile(analysis.predict_baseline(y_train), (len(y_test), 1))
    if not analysis.can_fit(y_train):
        return FoldResult(y_test, baseline, baseline, {})

    test_frame = frame.take(fold.test_indices)
    importance: dict[str, float] = {}
    with ignore_all_warnings():  # `evaluate` has emitted those of the whole table
        labels = NamedLabels(analysis.target.name or "", y_train)
        fitted = clone(model).fit(frame.take(fold.train_indices), labels)
        predicted = analysis.predict_fold(fitted, test_frame, y_train)
        if with_importance and len(y_test) >= MIN_IMPORTANCE_ROWS:
            order = np.random.default_rng(0).permutation(len(y_test))
            importance = fitted.importance(test_frame.take(order[:MAX_IMPORTANCE_ROWS_PER_FOLD]))
    return FoldResult(y_test, predicted, baseline, importance)


def _collect_scores(fold_metrics: Sequence[Mapping[str, float]]) -> dict[str, Score]:
    return {name: Score([metrics[name] for metrics in fold_metrics]) for name in fold_metrics[0]}


def _average_importance(results: Sequence[FoldResult]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for result in results:
        totals.update(result.importance)
    return {name: total / len(results) for name, total in totals.most_common()}


def _make_fold_decision(
    analysis: TaskAnalysis, results: Sequence[FoldResult], costs: Costs
) -> Decision:
    minority = analysis.minority_index
    assert minority is not None
    is_positive = np.concatenate([result.y == minority for result in results])
    scores = np.concatenate([result.predicted[:, minority] for result in results])
    fold_indices = np.repeat(np.arange(len(results)), [len(result.y) for result in results])
    return make_decision(analysis.output_names[minority], is_positive, scores, fold_indices, costs)
