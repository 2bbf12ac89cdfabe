"""Compose the base predictor: an ensemble, inside the corrections that its table needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tabgrow.data.schema import Schema
from tabgrow.ensemble.fitting import EnsembleFit
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.out_of_fold import calibrate_ensemble
from tabgrow.predictors.extrapolation import Extrapolation
from tabgrow.predictors.groups import GroupDetector, infer_groups
from tabgrow.predictors.imputation import MultipleImputation
from tabgrow.predictors.mixture import HorizonMixture, UnseenGroupMixture
from tabgrow.predictors.protocol import Predictor
from tabgrow.training.forecast import fit_forecast
from tabgrow.training.unseen_groups import fit_unseen_group_model


class BasePredictorFit(NamedTuple):
    predictor: Predictor[Any]
    groups: GroupDetector | None


def compose_base_predictor(
    fit: EnsembleFit, schema: Schema, options: FitOptions
) -> BasePredictorFit:
    ensemble, rows = fit.ensemble, fit.ensemble.rows
    predictor = calibrate_ensemble(fit, options.deadline)

    group_feature = schema.find_role_feature("group")
    groups = infer_groups(rows, [schema], group_feature)
    unseen_group_model = None
    if groups is not None:
        group_ids = groups.assign_group_ids(rows.x)
        unseen_group_model = fit_unseen_group_model(ensemble, group_ids, group_feature, options)
    period, trend, time_invariant_model = fit_forecast(ensemble, schema, options) or (None,) * 3

    if period is not None and time_invariant_model is not None:
        predictor = HorizonMixture(predictor, time_invariant_model, period)
    if groups is not None and unseen_group_model is not None:
        predictor = UnseenGroupMixture(predictor, unseen_group_model, groups)
    predictor = Extrapolation(
        predictor, find_numeric_features(schema, rows.x.device), period, trend
    )
    encoded_features = [each.feature_index for each in ensemble.generated_features.target_encodings]
    return BasePredictorFit(MultipleImputation(predictor, group_feature, encoded_features), groups)


def find_numeric_features(schema: Schema, device: torch.device) -> Tensor:
    """Return a mask of the features that come from number columns."""
    flags = [schema.columns[index].value_type == "number" for index in schema.source_indices]
    return torch.tensor(flags, dtype=torch.bool, device=device)
