"""Stack the components on out-of-fold predictions, and test the gain over the base model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from tabgrow.adaptation.discriminant.model import (
    BASE,
    ENSEMBLE,
    SUPERVISED,
    UNSUPERVISED,
    combine_components,
)
from tabgrow.adaptation.rows import FOLD_COUNT
from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.tasks.classification import fit_logit_weights

CLASS_PRIORS = ENSEMBLE + 1  # the index of a further prediction: the labels' class frequencies
MIN_VALIDATION_LABELS = 10  # fewer labels are only an input of the supervised discriminant
STACKING_PENALTY = 10.0
RECALIBRATION_PENALTY = 1.0
MIN_CONFIRMING_Z_SCORE = 1.645  # a one-sided test at the 5% level
MAX_REFUTING_Z_SCORE = -1.0


class Gain(NamedTuple):
    """The mean decrease in log loss on validation rows."""

    mean: float
    standard_error: float
    is_confirmed: bool

    @classmethod
    def from_log_proba(cls, before: Tensor, after: Tensor, y: Tensor, group_ids: Tensor) -> Gain:
        """Compare two predictions (row, class). The standard error is clustered by `group_ids`."""
        row_gains = nll_loss(before - after, y, reduction="none")
        group_indices = group_ids.unique(return_inverse=True)[1]
        group_sums = sum_by_index(row_gains - row_gains.mean(), group_indices)
        group_count = len(group_sums)
        variance = float(group_sums.square().sum()) * group_count / max(1, group_count - 1)
        mean = float(row_gains.mean())
        standard_error = variance**0.5 / len(y)
        return cls(mean, standard_error, mean > MIN_CONFIRMING_Z_SCORE * standard_error)

    @property
    def is_refuted(self) -> bool:
        return self.mean <= MAX_REFUTING_Z_SCORE * self.standard_error


class ComponentStack(NamedTuple):
    weights: list[float] | None  # one per component; None: the base model stays unchanged
    gain: Gain  # over the base model; if `weights` is None, that of the rejected stack
    log_proba: Tensor  # (row, class) from weights that were fitted without the row


def fit_component_stack(
    log_proba: Tensor,
    y: Tensor,
    group_ids: Tensor,
    label_count: int,
    has_unsupervised_evidence: bool,
) -> ComponentStack:
    """Fit stacking weights to out-of-fold predictions `log_proba` (component + 1, row, class).

    The last prediction is `CLASS_PRIORS`. `has_unsupervised_evidence` is whether a new feature is
    correlated with the base probabilities.
    """

    def measure_gain(after: Tensor, before: Tensor = log_proba[BASE]) -> Gain:
        return Gain.from_log_proba(before, after, y, group_ids)

    stacked_indices = [BASE, SUPERVISED, ENSEMBLE]
    ensemble_prior = 0.55 * label_count / (label_count + 20)  # more labels favour the ensemble
    prior_weights = [0.1, 1 - ensemble_prior, ensemble_prior]
    stacked = _stack_out_of_fold(
        log_proba[stacked_indices], y, group_ids, prior_weights, STACKING_PENALTY
    )
    # A shift in the class priors is not a gain from the new columns.
    recalibrated = _stack_out_of_fold(
        log_proba[[BASE, CLASS_PRIORS]], y, group_ids, prior_weights[1:], RECALIBRATION_PENALTY
    )
    gain = measure_gain(stacked)
    is_confirmed = gain.is_confirmed and measure_gain(stacked, recalibrated).is_confirmed

    # The result is a mixture of that stack and a fallback that uses no labels.
    if is_confirmed:
        stack_fraction = 1.0
    elif has_unsupervised_evidence and not gain.is_refuted:
        stack_fraction = 0.5  # inconclusive labels may be an unrepresentative sample
    else:
        stack_fraction = 0.0
    fallback_index = BASE
    if has_unsupervised_evidence and not measure_gain(log_proba[UNSUPERVISED]).is_refuted:
        fallback_index = UNSUPERVISED
    if not stack_fraction and fallback_index == BASE:
        return ComponentStack(None, gain._replace(is_confirmed=False), log_proba[BASE])

    weights = np.zeros(ENSEMBLE + 1)
    weights[stacked_indices] = fit_logit_weights(
        log_proba[stacked_indices], y, log_proba.new_ones(len(y)), prior_weights, STACKING_PENALTY
    )
    weights *= stack_fraction
    weights[fallback_index] += 1 - stack_fraction
    mixture = combine_components(
        torch.stack([stacked, log_proba[fallback_index]]), [stack_fraction, 1 - stack_fraction]
    )
    mixture_gain = measure_gain(mixture)._replace(is_confirmed=is_confirmed)
    return ComponentStack(weights.tolist(), mixture_gain, mixture)


def _stack_out_of_fold(
    log_proba: Tensor, y: Tensor, group_ids: Tensor, prior_weights: list[float], penalty: float
) -> Tensor:
    """Return each row's stacked log probabilities, from weights fitted to the other folds."""
    fold_ids = assign_folds(group_ids, FOLD_COUNT)
    stacked = torch.empty_like(log_proba[0])
    for fold in range(FOLD_COUNT):
        is_training = fold_ids != fold
        row_weight = log_proba.new_ones(int(is_training.sum()))
        weights = fit_logit_weights(
            log_proba[:, is_training], y[is_training], row_weight, prior_weights, penalty
        )
        stacked[~is_training] = combine_components(log_proba[:, ~is_training], weights)
    return stacked
