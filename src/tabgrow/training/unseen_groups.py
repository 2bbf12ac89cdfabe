"""Fit the model for unseen groups by cross-validation over the training groups."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import convert_values_to_scores, fit_conformal_scores
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import fit_ensemble
from tabgrow.ensemble.options import BUILDING_DEADLINE, FitOptions
from tabgrow.ensemble.recipe import Recipe
from tabgrow.ensemble.sampling import rank_within_class, shuffle_indices
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.ensemble.unseen_groups import (
    UnseenGroupClassifier,
    UnseenGroupModel,
    UnseenGroupRegressor,
)
from tabgrow.features.linear_model import LinearModel
from tabgrow.predictors.calibration import QuantilePredictor, ValidationFold, calibrate_predictor
from tabgrow.predictors.feature_subset import FeatureSubset
from tabgrow.predictors.protocol import Predictor
from tabgrow.tasks.protocol import compute_total_loss
from tabgrow.utils.threads import parallel_map

FOLD_COUNT = 3
MIN_GROUP_COUNT = 6
BAG_SIZE = 8
VALIDATION_BAG_SIZE = 3
MAX_CONTEXT_GROUPS = 1000
MAX_FULL_BAG_GROUPS = 250
MAX_VALIDATION_ROWS = 2400
MAX_LINEAR_ROWS = 10_000
MAX_TESTED_COLUMNS = 50  # of the targets, and of the features
RIDGE_PENALTIES = (1.0, 0.2, 0.03, 0.003)
STACKING_PENALTY = 2.0  # in units of one group's loss


def fit_unseen_group_model(
    main: Ensemble, group_ids: Tensor, group_feature: int | None, options: FitOptions
) -> Predictor[Any] | None:
    """Return None if the groups are too few, or do not differ.

    `group_ids` numbers the groups of `main.rows` from 0.
    """
    feature_indices = torch.arange(main.rows.x.shape[1], device=group_ids.device)
    if group_feature is not None:
        feature_indices = feature_indices[feature_indices != group_feature]
    rows = main.rows.select_columns(feature_indices)
    has_enough_groups = MIN_GROUP_COUNT <= group_ids.max() + 1 < len(group_ids)
    if not (len(feature_indices) and has_enough_groups and _has_group_structure(rows, group_ids)):
        return None
    return FeatureSubset(_GroupTrainer(main, rows, group_ids, options).fit_model(), feature_indices)


class _GroupTrainer:
    """Fits each component to any subset of the rows."""

    def __init__(
        self, main: Ensemble, rows: Support, group_ids: Tensor, options: FitOptions
    ) -> None:
        self.main = main
        self.rows = rows
        self.options = options
        self.generator = Generator().manual_seed(options.seed)
        self.group_count = int(group_ids.max()) + 1
        identity = torch.arange(self.group_count, device=group_ids.device)
        self.group_ids = shuffle_indices(identity, self.generator)[group_ids]
        self.fold_ids = assign_folds(self.group_ids, FOLD_COUNT)
        self.all_indices = torch.arange(len(group_ids), device=group_ids.device)
        self.model_type: type[UnseenGroupModel[Any]] = UnseenGroupClassifier
        self.center = 0.0
        if rows.regression:
            self.model_type = UnseenGroupRegressor
            self.center = float(rows.weight @ rows.y / rows.weight.sum())

    def fit_model(self) -> Predictor[Any]:
        folds = self._sample_folds()
        fold_model, components = self._cross_validate(folds)
        indices = torch.cat(folds)
        validation_rows = self.rows.select_rows(indices)
        linear_losses = [
            compute_total_loss(self.main.task, outputs, validation_rows)
            for outputs in components[2:]
        ]
        penalty_index = int(np.argmin(linear_losses))
        components = components[[0, 1, 2 + penalty_index]]
        rows_per_group = len(indices) / len(self.group_ids[indices].unique())
        penalty = STACKING_PENALTY * rows_per_group
        weights = fold_model.fit_weights(components, validation_rows, penalty)

        full_ensemble = None
        if weights[1]:
            full_ensemble = self._fit_ensemble(self.all_indices, self.main.recipe.surrogate)
        penalties = RIDGE_PENALTIES[: penalty_index + 1]
        linear_model = self._fit_linear_models(self.all_indices, penalties)[-1]
        bag = self._fit_fast_ensembles(self._sample_bag(self.all_indices, BAG_SIZE))
        model = self.model_type(bag, full_ensemble, linear_model, weights, self.center)
        if isinstance(model, UnseenGroupRegressor):
            return self._calibrate_model(model, folds, model.combine_components(components))
        return model

    def _sample_folds(self) -> list[Tensor]:
        """Return the row indices of each fold, with a bounded number of rows from each group."""
        rows_per_group = max(3, MAX_VALIDATION_ROWS // self.group_count)
        sample = self._sample_per_group(self.all_indices, rows_per_group)
        sample = sample[self.group_ids[sample].argsort(stable=True)][:MAX_VALIDATION_ROWS]
        return [sample[self.fold_ids[sample] == fold] for fold in range(FOLD_COUNT)]

    def _cross_validate(self, folds: list[Tensor]) -> tuple[UnseenGroupModel[Any], Tensor]:
        """Return the last fold's model, and the out-of-fold (component, row, output)."""
        components = []
        for fold, validation_indices in enumerate(folds):
            train_indices = torch.cat(folds[:fold] + folds[fold + 1 :])
            samples = self._sample_bag(train_indices, VALIDATION_BAG_SIZE)
            full_ensemble, *bag = self._fit_fast_ensembles([train_indices, *samples])
            linear_models = self._fit_linear_models(train_indices, RIDGE_PENALTIES)
            model = self.model_type(bag, full_ensemble, linear_models[0], center=self.center)
            x = self.rows.x[validation_indices]
            components.append(model.predict_components(x, linear_models))
        return model, torch.cat(components, 1)

    def _calibrate_model(
        self, model: QuantilePredictor, folds: list[Tensor], quantiles: Tensor
    ) -> QuantilePredictor:
        indices = torch.cat(folds)
        group_ids = self.group_ids[indices]
        scores = convert_values_to_scores(quantiles, self.rows.y[indices, None])[:, 0]
        # To the extent that errors belong to whole groups, few groups leave their scale uncertain.
        group_means = sum_by_index(scores, group_ids) / group_ids.bincount()
        between_fraction = group_means[group_ids].var() / (scores.var() + 1e-12)
        inflation = 1 + 4 * between_fraction / self.group_count
        conformal_scores = fit_conformal_scores(scores, self.rows.weight[indices]) * inflation
        fold_quantiles = quantiles.split([len(fold) for fold in folds])
        validation_folds = (
            ValidationFold(self.rows.weight * (self.fold_ids == i), folds[i], fold_quantiles[i])
            for i in range(FOLD_COUNT)
        )
        return calibrate_predictor(model, self.rows, conformal_scores, validation_folds)

    def _fit_ensemble(self, row_indices: Tensor, recipe: Recipe) -> Ensemble:
        rows = self.rows.select_rows(row_indices)
        options = self.options.make_auxiliary_options(recipe)
        return fit_ensemble(rows, self.main.task, self.main.backbone, options).ensemble

    def _fit_fast_ensembles(self, samples: list[Tensor]) -> list[Ensemble]:
        fit = partial(self._fit_ensemble, recipe=replace(self.main.recipe.surrogate, rounds=3))
        return parallel_map(fit, samples, max_workers=self.main.backbone.limits.at_once)

    def _sample_bag(self, row_indices: Tensor, max_size: int) -> list[Tensor]:
        """Return samples of one row from each group. With many groups, few samples suffice."""
        size = math.ceil(max_size * min(1, MAX_FULL_BAG_GROUPS / self.group_count))
        size = 1 if self.options.deadline.is_expired(BUILDING_DEADLINE) else size
        return [self._sample_per_group(row_indices, 1)[:MAX_CONTEXT_GROUPS] for _ in range(size)]

    def _fit_linear_models(
        self, row_indices: Tensor, penalties: Sequence[float]
    ) -> list[LinearModel]:
        sample = shuffle_indices(row_indices, self.generator)[:MAX_LINEAR_ROWS]
        return self.model_type.fit_linear_models(self.rows.select_rows(sample), penalties)

    def _sample_per_group(self, row_indices: Tensor, count: int) -> Tensor:
        row_indices = shuffle_indices(row_indices, self.generator)
        return row_indices[rank_within_class(self.group_ids[row_indices]) < count]


def _has_group_structure(rows: Support, group_ids: Tensor) -> bool:
    """Return whether the labels have any intraclass correlation, or some feature a strong one."""
    targets = rows.targets[:, :MAX_TESTED_COLUMNS]
    values = torch.cat([targets, rows.x[:, :MAX_TESTED_COLUMNS]], 1).double()
    values = (values - values.nanmean(0)).nan_to_num()
    sum_of_squares = values.square().sum(0)
    pair_count = float((group_ids.bincount()[group_ids] - 1).sum())
    covariance = (sum_by_index(values, group_ids).square().sum(0) - sum_of_squares) / pair_count
    correlation = covariance / (sum_of_squares / len(values) + 1e-30)
    z_scores = correlation * (pair_count / 2) ** 0.5
    has_correlated_labels = (z_scores[: targets.shape[1]] > 2.5).any()
    return bool(has_correlated_labels or ((z_scores > 4) & (correlation > 0.3)).any())
