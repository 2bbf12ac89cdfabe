"""Decompose a classifier's error into bias and variance (equation 13 of the BETA paper)."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.utils import resample


class BiasVariance(NamedTuple):
    """Squared differences of probabilities, summed over classes and averaged over test rows.

    Attributes
    ----------
    error : float
        The Brier score, which equals `bias + variance`.
    bias : float
        The error of the mean prediction. It includes the label noise, which a sample cannot
        separate from it.
    variance : float
        The variance of the predictions across training sets.
    """

    error: float
    bias: float
    variance: float


def bias_variance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    train_rows: int,
    test_rows: int = 500,
    repeats: int = 10,
    random_state: int = 0,
) -> BiasVariance:
    """Estimate the bias and variance of a classifier's Brier score.

    Clones of the classifier are fitted to random training sets, and all predict the same test set.

    Parameters
    ----------
    estimator : classifier
        A scikit-learn classifier with `predict_proba`. It is not modified.
    X : array-like of shape (n_samples, n_features)
        The population to sample from. It should have several times `train_rows` rows, since
        overlapping training sets underestimate the variance.
    y : array-like of shape (n_samples,)
        The class labels.
    train_rows : int
        The size of each training set, which is sampled without replacement.
    test_rows : int, default=500
        The size of the test set.
    repeats : int, default=10
        The number of training sets, which must be at least 2.
    random_state : int, default=0
        The seed for sampling the rows.

    Returns
    -------
    BiasVariance
        A named tuple of `error`, `bias` and `variance`.
    """
    classes, labels = np.unique(np.asarray(y), return_inverse=True)
    if repeats < 2:
        raise ValueError(f"repeats must be at least 2, but got {repeats}.")
    if train_rows + test_rows >= len(labels):
        raise ValueError(
            f"X must have more rows than train_rows + test_rows ({train_rows:,} + {test_rows:,}), "
            f"but has {len(labels):,}."
        )
    rng = np.random.RandomState(random_state)
    X_pool, X_test, y_pool, y_test = train_test_split(
        X, labels, test_size=test_rows, random_state=rng
    )
    probas = np.zeros((repeats, test_rows, len(classes)))
    for proba in probas:
        sample = resample(X_pool, y_pool, replace=False, n_samples=train_rows, random_state=rng)
        model = clone(estimator).fit(*sample)
        proba[:, model.classes_] = model.predict_proba(X_test)  # a class may be absent
    error = np.square(probas - np.eye(len(classes))[y_test]).sum(2).mean()
    variance = probas.var(0, ddof=1).sum(1).mean()
    return BiasVariance(float(error), float(error - variance), float(variance))
