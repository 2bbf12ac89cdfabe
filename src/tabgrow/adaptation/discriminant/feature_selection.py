"""Significance tests that select new columns, each with control of the false discovery rate.

`source_indices` (feature,) has the column that each feature comes from, and each function returns
such column indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # imports its submodules lazily
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.adaptation.rows import compute_log_proba
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.importance import select_important_columns

FALSE_DISCOVERY_RATE = 0.02
MAX_PERMUTED_ROWS = 20_000  # summed over the columns and folds
NEGLIGIBLE_LOSS = 0.5  # added to a standard error, so that tiny changes are not significant


class FoldEnsemble(NamedTuple):
    """The ensemble of one cross-validation fold, and that fold's validation rows."""

    ensemble: Ensemble
    x: Tensor
    y: Tensor


def find_correlated_columns(features: Tensor, source_indices: Tensor, signal: Tensor) -> Tensor:
    """Return the columns with a feature that is correlated with `signal` (row, class)."""
    if not len(source_indices):
        return source_indices
    signal = signal - signal.mean(0)
    n_classes = signal.shape[1]
    if n_classes == 2:
        signal = signal[:, 1:]
    else:  # a test for a linear trend: classes are often ordinal, and target bins always are
        signal = torch.column_stack([signal, signal @ torch.arange(n_classes).to(signal)])
    p_values = _compute_p_values(features, signal).cpu().numpy()
    return source_indices[_find_discoveries(p_values).any(1).tolist()].unique()


def find_dependent_columns(
    features: Tensor, source_indices: Tensor, base_features: Tensor, is_selected: Tensor
) -> Tensor:
    """Return the unselected columns that are correlated with a base or a selected feature.

    Noise is independent of all other columns. Informative columns rarely are, and many weak ones
    add up to a gain.
    """
    references = torch.cat([base_features, features[:, is_selected]], 1)
    references = references - references.mean(0)
    candidate_sources = source_indices[~is_selected]
    candidates = candidate_sources.unique()
    if not len(candidates) or not references.shape[1]:
        return candidates[:0]
    min_p_values = _compute_p_values(features[:, ~is_selected], references).amin(1)
    # Each column gets one Bonferroni-corrected p-value. Otherwise the many discoveries in an
    # informative column would lower the threshold for noise.
    column_p_values = []
    for column_index in candidates:
        p_values = min_p_values[candidate_sources == column_index]
        corrected = float(p_values.min()) * len(p_values) * references.shape[1]
        column_p_values.append(min(1.0, corrected))
    return candidates[_find_discoveries(np.array(column_p_values)).tolist()]


def find_predictive_columns(folds: Sequence[FoldEnsemble], source_indices: Tensor) -> Tensor:
    """Return the columns whose permutation increases the ensembles' validation loss.

    This finds columns that matter only in interactions. A feature with source -1 is not tested.
    """
    first_fold = folds[0]
    candidates = select_important_columns(
        lambda x: first_fold.ensemble.predict(x).proba, first_fold.x, source_indices
    )
    max_rows = MAX_PERMUTED_ROWS // (len(folds) * (1 + len(candidates)))
    masks = source_indices == candidates[:, None]
    increases = torch.cat([_measure_loss_increases(fold, masks, max_rows) for fold in folds], 1)
    z_scores = increases.sum(1) / (increases.norm(dim=1) + NEGLIGIBLE_LOSS)
    return candidates[_find_discoveries(scipy.stats.norm.sf(z_scores.cpu().numpy())).tolist()]


def _measure_loss_increases(fold: FoldEnsemble, masks: Tensor, max_rows: int) -> Tensor:
    """Return the increase in log loss (mask, row) from permuting the features of each mask."""
    x, y = fold.x[:max_rows], fold.y[:max_rows]
    masks = torch.cat([masks.new_zeros(1, masks.shape[1]), masks])  # the first permutes nothing
    permuted = torch.where(masks[:, None], x.roll(1, 0), x).flatten(0, 1)
    log_proba = compute_log_proba(fold.ensemble.predict(permuted).proba)
    log_proba = log_proba.unflatten(0, (len(masks), -1))
    log_likelihoods = log_proba[:, torch.arange(len(y), device=y.device), y]
    return log_likelihoods[0] - log_likelihoods[1:]


def _compute_p_values(features: Tensor, signals: Tensor) -> Tensor:
    """Return p-values (feature, signal) of a chi-squared test of zero correlation."""
    # The variance is a sandwich estimate, so a few outlying rows cannot produce a discovery.
    variances = features.square().T @ signals.square() + 1e-6
    chi_squared = (features.T @ signals).square() / variances
    return torch.special.erfc((chi_squared.double() / 2).sqrt())


def _find_discoveries(p_values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the p-values that the Benjamini-Hochberg procedure finds significant."""
    adjusted = scipy.stats.false_discovery_control(p_values.ravel()).reshape(p_values.shape)
    return adjusted < FALSE_DISCOVERY_RATE
