"""Estimate the label variance that rare values explain in other rows with the same values.

Labels are (row, output): one column for regression, one-hot for classification. An estimate that
is not statistically significant is 0.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from tabgrow.distillation.input_encoding import Indices

type Matrix = NDArray[np.floating]

MAX_P_VALUE = 0.001


def estimate_level_variance(residuals: Matrix, levels: Indices, label_variance: float) -> float:
    """Return the mean product of `residuals` over pairs of rows with equal, sorted `levels`.

    The residuals are centered, since the student learns the mean effect of the removed levels.
    """
    residuals = residuals - residuals.mean(0)
    _, starts, counts = np.unique(levels, return_index=True, return_counts=True)
    level_sums = np.add.reduceat(residuals, starts)
    pair_count = (counts * (counts - 1) / 2).sum()
    estimate = (np.square(level_sums).sum() - np.square(residuals).sum()) / (2 * pair_count)
    if estimate <= 0:
        return 0.0
    covariance = residuals.T @ residuals / len(residuals)
    # A few extreme levels inflate `covariance`. Without an effect it is at most the labels'.
    null_deviation = np.linalg.norm(covariance) * min(1, label_variance / covariance.trace())
    p_value = stats.norm.sf(estimate * np.sqrt(pair_count) / null_deviation)
    return float(estimate) if p_value <= MAX_P_VALUE else 0.0


def estimate_added_variance(labels: Matrix, base_scores: Matrix, added_scores: Matrix) -> float:
    """Return the variance that out-of-fold `added_scores` explain beyond `base_scores` (F-test)."""
    base = np.column_stack([np.ones(len(labels)), base_scores])
    base_error, base_rank = _fit_least_squares(base, labels)
    error, rank = _fit_least_squares(np.hstack([base, added_scores]), labels)
    added_dof = rank - base_rank
    residual_dof = len(labels) - rank
    if min(added_dof, residual_dof) < 1:
        return 0.0
    null_gain = error * added_dof / residual_dof  # expected without an effect
    critical_value = stats.f.isf(MAX_P_VALUE, added_dof, residual_dof)
    if base_error - error <= null_gain * critical_value:
        return 0.0
    return (base_error - error - null_gain) / len(labels)


def _fit_least_squares(x: Matrix, labels: Matrix) -> tuple[float, int]:
    """Return the sum of squared residuals, and the rank of `x`."""
    coefficients, _, rank, _ = np.linalg.lstsq(x, labels, rcond=1e-6)
    return float(np.square(labels - x @ coefficients).sum()), int(rank)
