"""Correct the prediction for a duplicated training row with that row's class counts.

Members see duplicates merged into relative weights. So they cannot distinguish 9 against 1 from 900
against 100, nor whether the duplicates of a row always have the same label. The correction is the
posterior mean of a Dirichlet-multinomial model whose prior mean is the members' prediction.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Support
from tabgrow.features.lookup import look_up_rows
from tabgrow.predictors.protocol import Predictor
from tabgrow.tasks.predictions import ClassPrediction

MIN_DUPLICATE_COUNT = 10
MIN_DUPLICATED_ROWS = 30  # from this many, rows with fewer duplicates are informative too
MAX_SINGLE_ROW_CONCENTRATION = 8.0  # up to this concentration, one observation matters
MAX_FITTED_ROWS = 2000
CONCENTRATION_GRID = [2.0**exponent for exponent in range(-2, 17)]


class DuplicateCounts(NamedTuple):
    keys: Tensor  # (unique row,) sorted hashes
    counts: Tensor  # (unique row, class)
    concentration: Tensor  # () the number of observations that the members' prediction is worth

    def correct_prediction(
        self, x: Tensor, prediction: ClassPrediction[Tensor]
    ) -> ClassPrediction[Tensor]:
        counts = look_up_rows(self.keys, self.counts, x)
        total = counts.sum(1, keepdim=True) + self.concentration
        return ClassPrediction((counts + self.concentration * prediction.proba) / total)


def fit_duplicate_counts(
    rows: Support, predictor: Predictor[ClassPrediction[Tensor]]
) -> DuplicateCounts | None:
    """`rows` include duplicates. Their weights set the class ratios, but add no observations."""
    keys, group_ids = hash_rows(rows.x).unique(return_inverse=True)
    weight = rows.weight.double() / rows.weight.max()
    group_weight = sum_by_index(weight, group_ids)
    effective_counts = group_weight.square() / sum_by_index(weight.square(), group_ids)  # Kish
    if len(keys) >= MIN_DUPLICATED_ROWS:
        # A factor common to all counts means that the table was concatenated with itself.
        effective_counts = effective_counts / int(np.gcd.reduce(group_ids.bincount().cpu().numpy()))
    is_frequent = effective_counts > MIN_DUPLICATE_COUNT - 0.5
    is_duplicated = effective_counts > 1.5
    has_many_duplicates = bool(is_duplicated.sum() >= MIN_DUPLICATED_ROWS)
    is_informative = is_duplicated if has_many_duplicates else is_frequent
    if not is_informative.any():
        return None

    counts = weight.new_zeros(len(keys), rows.n_classes)
    observations = weight * (effective_counts / group_weight)[group_ids]
    counts.index_put_((group_ids, rows.y), observations, accumulate=True)
    row_indices = torch.arange(len(group_ids), device=keys.device)
    representatives = group_ids.new_zeros(len(keys)).scatter_(0, group_ids, row_indices)
    fitted = is_informative.nonzero()[:MAX_FITTED_ROWS, 0]
    proba = predictor.predict(rows.x[representatives[fitted]]).proba
    concentration = _fit_concentration(counts[fitted], proba)
    if has_many_duplicates and concentration <= MAX_SINGLE_ROW_CONCENTRATION:
        return DuplicateCounts(keys, counts, concentration)
    if is_frequent.any():
        return DuplicateCounts(keys[is_frequent], counts[is_frequent], concentration)
    return None


def _fit_concentration(counts: Tensor, proba: Tensor) -> Tensor:
    """Return the maximum-likelihood concentration of a Dirichlet prior with mean `proba`."""

    def compute_log_likelihood(concentration: float) -> float:
        prior = concentration * proba + 1e-12
        class_terms = (counts + prior).lgamma() - prior.lgamma()
        total_terms = (counts + prior).sum(1).lgamma() - prior.sum(1).lgamma()
        return float(class_terms.sum() - total_terms.sum())

    return counts.new_tensor(max(CONCENTRATION_GRID, key=compute_log_likelihood))
