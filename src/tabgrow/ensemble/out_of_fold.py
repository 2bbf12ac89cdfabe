"""Predict an ensemble's training rows with surrogate ensembles that are fitted without them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows, shuffle_columns
from tabgrow.backbones.quantiles import convert_values_to_scores, fit_conformal_scores
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import EnsembleFit, fit_ensemble
from tabgrow.ensemble.options import BUILDING_DEADLINE, FitOptions
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.predictors.batching import replace_rows
from tabgrow.predictors.calibration import ValidationFold, calibrate_predictor
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor, Wrapper
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.tasks.regression import RegressionTask
from tabgrow.utils.deadline import Deadline

MAX_FOLD_FRACTION = 0.25  # of the training rows
MIN_TRAINING_ROWS = 8
MIN_FREQUENT_ROW_COUNT = 10  # such a frequent query equals a training row by coincidence

MIN_CONFORMAL_ROWS = 200
CALIBRATION_FOLD_COUNT = 3
MAX_CALIBRATION_ROWS = 2000  # once so many are predicted, the remaining folds are skipped
MAX_SURROGATE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class OutOfFold[P: BasePrediction](Wrapper[P]):
    """Predicts as `base` does, except for queries that are its training rows."""

    base: Ensemble[P]

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        prediction = self.base.predict(x, options)
        keys, training_keys = hash_rows(x), hash_rows(self.rows.x)
        is_training_row = _find_training_rows(x, keys, training_keys)
        if not is_training_row.any() or len(training_keys) < MIN_TRAINING_ROWS:
            return prediction
        unique_keys = keys[is_training_row].unique()
        fold_count = math.ceil(len(unique_keys) / (MAX_FOLD_FRACTION * len(training_keys)))
        fold_ids = assign_folds(unique_keys, fold_count)
        for fold in range(fold_count):
            fold_keys = unique_keys[fold_ids == fold]
            weight = self.rows.weight * ~torch.isin(training_keys, fold_keys)
            is_in_fold = torch.isin(keys, fold_keys)
            fold_prediction = fit_surrogate(self.base, weight).predict(x[is_in_fold])
            prediction = replace_rows(prediction, is_in_fold, fold_prediction)
        return prediction


def fit_surrogate(ensemble: Ensemble, weight: Tensor) -> Ensemble:
    """Fit a cheaper ensemble to the same rows with these weights. A weight of 0 excludes a row."""
    rows = replace(ensemble.rows, weight=weight).select_rows(weight > 0)
    options = FitOptions(ensemble.recipe.surrogate)
    return fit_ensemble(rows, ensemble.task, ensemble.backbone, options).ensemble


def calibrate_ensemble(fit: EnsembleFit, deadline: Deadline) -> Predictor[Any]:
    """Calibrate a regression on its validation rows, or by cross-validation if it has none."""
    ensemble, validation = fit
    rows = ensemble.rows
    if not isinstance(ensemble.task, RegressionTask):
        return ensemble
    if validation is None:
        return calibrate_predictor(ensemble, rows, None, _cross_validate(ensemble, deadline))
    indices, quantiles = validation
    conformal_scores = None
    if len(indices) >= MIN_CONFORMAL_ROWS:
        label_scores = convert_values_to_scores(quantiles, rows.y[indices, None])[:, 0]
        conformal_scores = fit_conformal_scores(label_scores, rows.weight[indices])
    excluded_weight = torch.zeros_like(rows.weight).index_fill_(0, indices, 1) * rows.weight
    fold = ValidationFold(excluded_weight, indices, quantiles)
    return calibrate_predictor(ensemble, rows, conformal_scores, [fold])


def _cross_validate(ensemble: Ensemble, deadline: Deadline) -> Iterator[ValidationFold]:
    rows, fold_count = ensemble.rows, CALIBRATION_FOLD_COUNT
    ranks = rows.y.argsort(stable=True).argsort()
    fold_ids = assign_folds(ranks, fold_count)  # by rank, so that each fold has part of the tail
    is_sampled = ranks // fold_count % math.ceil(len(ranks) / MAX_SURROGATE_ROWS) == 0
    sampled_weight = rows.weight * is_sampled
    # Merged duplicates whose features also occur with other labels are independent observations,
    # so their weight is divided among the folds.
    feature_group_ids = hash_rows(rows.x).unique(return_inverse=True)[1]
    has_other_labels = feature_group_ids.bincount()[feature_group_ids] > 1
    is_divided = has_other_labels & (rows.weight > (fold_count - 0.5) * rows.weight.min())
    for fold in range(fold_count):
        excluded_weight = sampled_weight * torch.where(is_divided, 1 / fold_count, fold_ids == fold)
        indices = excluded_weight.nonzero()[:, 0]
        surrogate = fit_surrogate(ensemble, sampled_weight - excluded_weight)
        yield ValidationFold(excluded_weight, indices, surrogate.predict(rows.x[indices]).quantiles)
        has_enough_rows = (fold + 1) * len(indices) >= MAX_CALIBRATION_ROWS
        if has_enough_rows or deadline.is_expired(BUILDING_DEADLINE):
            break


def _find_training_rows(x: Tensor, keys: Tensor, training_keys: Tensor) -> Tensor:
    """Return a mask of the queries that equal a training row, unless that is a coincidence."""
    known_keys, label_counts = training_keys.unique(return_counts=True)
    known_keys = known_keys[label_counts == 1]
    _, group_ids, duplicate_counts = keys.unique(return_inverse=True, return_counts=True)
    is_match = torch.isin(keys, known_keys) & (duplicate_counts[group_ids] < MIN_FREQUENT_ROW_COUNT)
    if not is_match.any():
        return is_match
    chance_match_count = torch.isin(hash_rows(shuffle_columns(x)), known_keys).sum()
    return is_match & (2 * chance_match_count <= is_match.sum())
