"""Predict labels from text alone, by cross-fitted ridge regression.

A text's key assigns it to a fold. A training text is always scored by the regression that excludes
its fold, at `fit` and afterwards. So no score leaks its row's label, and a training row has the
same features when it is predicted. An unseen text gets the mean score of all regressions.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # imports its submodules lazily
from numpy.typing import NDArray

N_FOLDS = 4  # with many folds, a score below those of similar texts leaks the row's label
MAX_SCORES = 32  # more classes are randomly projected to this many scores
RIDGE_PENALTY = 0.5
CONJUGATE_GRADIENT_STEPS = 30
NOISE_CORRELATION = 0.3  # between the labels of rows that have the same text
MIN_Z_SCORE = 2.5
BLOOM_BITS_PER_TEXT = 8  # one unseen text in eight is a false positive, which is harmless
_EPSILON = 1e-30  # prevents division by zero


class AggregatedLabels(NamedTuple):
    """The mean encoded label of each unique text, and the relative precision of that mean."""

    means: NDArray[np.float32]  # (text, score)
    precision: NDArray[np.float32]  # (text,)

    @classmethod
    def from_rows(
        cls,
        text_indices: NDArray[np.int32],
        y: NDArray[Any],
        weight: NDArray[np.float64],
        n_texts: int,
    ) -> AggregatedLabels:
        """Aggregate rows by text, except those with index -1. An integer `y` holds classes."""
        if y.dtype.kind == "i":
            classes, values = y, weight
        else:
            classes, values = np.zeros_like(text_indices), weight * y
        rows = np.flatnonzero(text_indices >= 0)
        codes = _make_class_codes(y)
        sums = scipy.sparse.coo_array(
            (values[rows], (text_indices[rows], classes[rows])), (n_texts, len(codes))
        )
        total_weight = np.bincount(text_indices[rows], weight[rows], n_texts)
        means = sums.tocsr() @ codes / total_weight[:, None]
        # The mean of n equicorrelated labels has variance rho + (1 - rho) / n.
        independent_variance = (1 - NOISE_CORRELATION) * np.median(total_weight) / total_weight
        precision = 1 / (NOISE_CORRELATION + independent_variance)
        return cls(means.astype(np.float32), precision.astype(np.float32))


class TextScorer(NamedTuple):
    """One ridge regression for each fold, on a TF-IDF matrix (text, bucket)."""

    coefficients: NDArray[np.float32]  # (fold, bucket, score)
    bloom_filter: NDArray[np.uint8]  # the packed bits of the training texts' keys

    @classmethod
    def fit(
        cls, tf_idf: scipy.sparse.csr_array, keys: NDArray[np.int64], labels: AggregatedLabels
    ) -> TextScorer:
        hashes, folds = np.divmod(keys, N_FOLDS)
        bits = np.zeros(BLOOM_BITS_PER_TEXT * len(keys), bool)
        bits[hashes % len(bits)] = True
        return cls(_fit_ridge_regressions(tf_idf, labels, folds), np.packbits(bits))

    def predict(
        self, tf_idf: scipy.sparse.csr_array, keys: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Return the scores (text, score), which are out-of-fold for training texts."""
        fold_scores = np.stack([tf_idf @ coefficients for coefficients in self.coefficients])
        hashes, folds = np.divmod(keys, len(fold_scores))
        bits = np.unpackbits(self.bloom_filter)
        is_training_text = bits[hashes % len(bits), None]
        out_of_fold_scores = fold_scores[folds, np.arange(len(keys))]
        mean_scores = sum(fold_scores) / len(fold_scores)
        return np.where(is_training_text, out_of_fold_scores, mean_scores)


def count_scores(y: NDArray[Any]) -> int:
    return int(_make_class_codes(y).shape[1])


def is_predictive(scores: NDArray[np.float32], labels: AggregatedLabels) -> bool:
    """Return whether the covariance of `scores` and `labels` is positive, by a one-sided z-test."""
    centered_labels = labels.means - np.average(labels.means, 0, labels.precision)
    centered_scores = scores - scores.mean(0)
    products = labels.precision * (centered_scores * centered_labels).sum(1, dtype=np.float64)
    # The variance doubles because each pair of similar texts contributes to both of their scores.
    standard_error = np.sqrt(2 * np.square(products).sum())
    return bool(products.sum() > MIN_Z_SCORE * standard_error + 1e-9)


def _fit_ridge_regressions(
    tf_idf: scipy.sparse.csr_array, labels: AggregatedLabels, folds: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return the coefficients (fold, bucket, score) of the regression that excludes each fold.

    Batched conjugate gradients solve the dual problems (X X^T + penalty / precision) a = y - mean.
    The coefficients are X^T a. The iterates have shape (text, fold, score).
    """
    n_texts, n_buckets = tf_idf.shape
    is_train = (folds[:, None] != np.arange(N_FOLDS))[..., None]
    precision = labels.precision[:, None, None]
    targets = labels.means[:, None]
    train_precision = is_train * precision
    train_means = (train_precision * targets).sum(0) / (train_precision.sum(0) + _EPSILON)

    residual = is_train * (targets - train_means)
    direction = residual
    dual = np.zeros_like(residual)
    squared_norm = np.square(residual).sum(0)
    for _ in range(CONJUGATE_GRADIENT_STEPS):
        product = tf_idf @ (tf_idf.T @ direction.reshape(n_texts, -1))
        product = is_train * product.reshape(dual.shape) + RIDGE_PENALTY / precision * direction
        step_size = squared_norm / ((direction * product).sum(0) + _EPSILON)
        dual = dual + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm = squared_norm
        squared_norm = np.square(residual).sum(0)
        direction = residual + squared_norm / (previous_squared_norm + _EPSILON) * direction
    coefficients = tf_idf.T @ dual.reshape(n_texts, -1)
    return coefficients.reshape(n_buckets, *dual.shape[1:]).swapaxes(0, 1)


def _make_class_codes(y: NDArray[Any]) -> NDArray[np.float64]:
    """Return the code of each class (class, score). A regression target counts as one class."""
    n_classes = int(y.max()) + 1 if y.dtype.kind == "i" else 1
    if n_classes > MAX_SCORES:
        return np.random.default_rng(0).normal(size=(n_classes, MAX_SCORES))
    one_hot = np.eye(n_classes)
    return one_hot[:, 1:] if n_classes == 2 else one_hot
