"""Detect target leakage: a single feature that determines the target."""

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.schema import Schema
from tabgrow.utils.arrays import compute_ranks

MIN_ROWS, MAX_ROWS = 20, 6000
MAX_CLASSES = 50  # only the most frequent classes are predicted
MIN_LEAK_R2 = 0.95
MAX_DISCRETE_FRACTION = 0.75  # a feature with more unique values per row counts as continuous
MISCLASSIFICATION_ERROR = 2.0  # the squared error of one wrong one-hot prediction
_EVEN_ROWS, _ODD_ROWS = slice(0, None, 2), slice(1, None, 2)


def find_leaking_columns(
    schema: Schema, x: NDArray[np.float32], y: NDArray[np.generic], regression: bool
) -> dict[str, float]:
    """Return the leaking columns, each with its R² in two-fold cross-validation.

    The model is a decision tree on one feature, which detects thresholds, categories and
    informative missing values.
    """
    if len(y) < MIN_ROWS:
        return {}
    # Imported here because it is slow, and prediction does not need it.
    from sklearn.tree import DecisionTreeRegressor

    rows, targets = _sample_targets(y, regression)
    total_error = np.square(targets - targets.mean(0)).sum()
    max_error = (1 - MIN_LEAK_R2) * total_error
    tree = DecisionTreeRegressor(max_leaf_nodes=200, random_state=0)
    scores = {}
    for feature, column_index in zip(x[rows].T, schema.source_indices, strict=True):
        # Missing values get the highest rank.
        ranks = np.unique(feature, return_inverse=True)[1].astype(np.float32)[:, None]
        # A strong continuous predictor can separate a small sample by chance.
        is_continuous = ranks.max() > MAX_DISCRETE_FRACTION * len(rows)
        penalty = MISCLASSIFICATION_ERROR if is_continuous and not regression else 0.0
        error = 0.0
        for train, test in [(_EVEN_ROWS, _ODD_ROWS), (_ODD_ROWS, _EVEN_ROWS)]:
            if error + penalty < max_error:
                tree.fit(ranks[train].copy(), targets[train], check_input=False)
                predicted = tree.predict(ranks[test].copy(), check_input=False)
                error += np.square(targets[test] - predicted.reshape(len(predicted), -1)).sum()
        if error + penalty < max_error:
            scores[schema.columns[column_index].name] = float(1 - error / total_error)
    return scores


def _sample_targets(
    y: NDArray[np.generic], regression: bool
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return a sample of row indices, and their targets (row, output): ranks or one-hot classes."""
    rows = np.random.default_rng(0).permutation(len(y))[:MAX_ROWS]
    if regression:
        return rows, compute_ranks(y[rows])[:, None]
    # Sorting stratifies the alternating folds, so that both have the rare classes.
    rows = rows[np.argsort(y[rows], kind="stable")]
    classes = np.argsort(-np.bincount(y.astype(int)))[:MAX_CLASSES]
    return rows, (y[rows, None] == classes).astype(float)
