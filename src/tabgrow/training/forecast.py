"""Fit what a model needs to predict rows that are later than all of its training rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tabgrow.data.column_types import DateColumn
from tabgrow.data.schema import Schema
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import fit_ensemble
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.out_of_fold import calibrate_ensemble
from tabgrow.predictors.feature_subset import FeatureSubset
from tabgrow.predictors.protocol import Predictor
from tabgrow.predictors.time_trend import TimeTrend, TrainingPeriod, fit_time_trend

MIN_ROWS = 20
DAYS_PER_YEAR = 365.25
MIN_SEASONAL_DAYS = 0.9 * DAYS_PER_YEAR  # to observe the seasons
MIN_TREND_DAYS = 2 * DAYS_PER_YEAR  # to distinguish a trend from them
# A date part is informative about later rows only after this many days. The day of the month needs
# several cycles, because with the weekday it would identify the date.
MIN_CYCLE_DAYS = {
    "day of year": MIN_SEASONAL_DAYS,
    "day of month": DAYS_PER_YEAR,
    "weekday": 7,
    "time of day": 1,
}


class Forecast(NamedTuple):
    period: TrainingPeriod
    trend: TimeTrend
    # A model without the clamped features. None: the last level and the trend persist.
    time_invariant_model: Predictor[Any] | None


def fit_forecast(main: Ensemble, schema: Schema, options: FitOptions) -> Forecast | None:
    """Return None if the table has no time column, or too few times."""
    time_feature = schema.find_role_feature("time")
    if time_feature is None:
        return None
    rows = main.rows.select_rows(main.rows.x[:, time_feature].isfinite())
    time = rows.x[:, time_feature].double()
    if len(time) < MIN_ROWS or not (duration := float(time.max() - time.min())):
        return None

    column = schema.columns[schema.source_indices[time_feature]]
    parts = dict(enumerate(column.parts if isinstance(column, DateColumn) else [], time_feature))
    days = time * schema.scales[time_feature] + schema.origins[time_feature]
    day_count = float(days.max() - days.min()) if parts else torch.inf
    incomplete = [index for index, part in parts.items() if day_count < MIN_CYCLE_DAYS.get(part, 0)]
    clamped_features = rows.x.new_tensor([time_feature, *incomplete], dtype=torch.long)
    period = TrainingPeriod(duration, clamped_features, rows.x[time.argmax(), clamped_features])

    all_features = torch.arange(rows.x.shape[1], device=time.device)
    invariant_features = all_features[~torch.isin(all_features, clamped_features)]
    seasonal = [index for index, part in parts.items() if part == "day of year"]
    covariates = invariant_features[
        ~torch.isin(invariant_features, all_features.new_tensor(seasonal))
    ]
    if len(covariates):
        covariate_rows = rows.select_columns(covariates)
    else:
        covariate_rows = rows.with_numeric_features(torch.zeros_like(rows.x[:, :1]))
    years = days / DAYS_PER_YEAR if seasonal and day_count >= MIN_SEASONAL_DAYS else None
    relative_time = (time - time.min()) / duration
    trend = fit_time_trend(covariate_rows, main.task.compute_response(rows), relative_time, years)

    if day_count >= MIN_TREND_DAYS or trend.is_linear:
        return Forecast(period, trend, None)
    # The change may have been seasonal, so it is not extrapolated.
    model = _fit_time_invariant_model(main, invariant_features, options)
    return Forecast(period, trend._replace(slope=0 * trend.slope), model)


def _fit_time_invariant_model(
    main: Ensemble, feature_indices: Tensor, options: FitOptions
) -> Predictor[Any] | None:
    if not len(feature_indices):
        return None
    rows = main.rows.select_columns(feature_indices)
    fit = fit_ensemble(
        rows, main.task, main.backbone, options.make_auxiliary_options(main.recipe.surrogate)
    )
    return FeatureSubset(calibrate_ensemble(fit, options.deadline), feature_indices)
