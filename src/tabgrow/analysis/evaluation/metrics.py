"""The metrics of one set of predictions. A metric that is undefined on its rows is NaN."""

import numpy as np
import sklearn  # imports its submodules lazily
from numpy.typing import NDArray

INTERVAL_QUANTILES = (0.05, 0.95)


def compute_classification_metrics(
    y: NDArray[np.int64], proba: NDArray[np.float64]
) -> dict[str, float]:
    """`y` has class indices. AUC is the one-vs-rest macro average over the classes in `y`."""
    y_predicted = proba.argmax(1)
    classes = np.unique(y)
    auc = np.nan
    if len(classes) > 1:
        auc = np.mean(
            [sklearn.metrics.roc_auc_score(y == index, proba[:, index]) for index in classes]
        )
    mean_recall = sklearn.metrics.recall_score(y, y_predicted, labels=classes, average="macro")
    return {
        "accuracy": float(sklearn.metrics.accuracy_score(y, y_predicted)),
        "balanced_accuracy": float(mean_recall),
        "auc": float(auc),
        "log_loss": float(sklearn.metrics.log_loss(y, proba, labels=range(proba.shape[1]))),
    }


def compute_minority_metrics(
    is_positive: NDArray[np.bool_], scores: NDArray[np.float64]
) -> dict[str, float]:
    """Return the average precision and the lift of the top decile of `scores`.

    Rows that tie at the decile's boundary count fractionally.
    """
    if not is_positive.any():
        return {"average_precision": np.nan, "lift": np.nan}
    decile_size = max(1, len(scores) // 10)
    boundary = np.sort(scores)[-decile_size]
    is_above = scores > boundary
    tied_positives = is_positive[scores == boundary].mean() * (decile_size - is_above.sum())
    true_positives = is_positive[is_above].sum() + tied_positives
    return {
        "average_precision": float(sklearn.metrics.average_precision_score(is_positive, scores)),
        "lift": float(true_positives / decile_size / is_positive.mean()),
    }


def compute_regression_metrics(
    y: NDArray[np.float64], predicted: NDArray[np.float64]
) -> dict[str, float]:
    """`predicted` (row, 3) has the mean, and then the quantiles at `INTERVAL_QUANTILES`."""
    mean, lower, upper = predicted.T
    return {
        "rmse": float(sklearn.metrics.root_mean_squared_error(y, mean)),
        "mae": float(sklearn.metrics.mean_absolute_error(y, mean)),
        "r2": float(sklearn.metrics.r2_score(y, mean)) if y.var() else np.nan,
        "coverage_90": float(((lower <= y) & (y <= upper)).mean()),
    }
