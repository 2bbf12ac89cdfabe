"""Extrapolate past the training period, and past the training range of numeric features.

A kernel reverts to the prior far from its training rows. So the query is clamped to the training
range, and a linear trend and its uncertainty are added to the prediction for that point.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tabgrow.predictors.batching import replace_rows
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Wrapper
from tabgrow.predictors.range_trend import RangeTrend, compute_excess, fit_range_trend
from tabgrow.predictors.time_trend import TimeTrend, TrainingPeriod
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.utils.tensor_codec import check_indices

MAX_RANGE_FEATURES = 256  # in a wider table, most rows are outside some feature's range
MIN_RANGE_ROWS = 20


@dataclass(frozen=True, eq=False)
class Extrapolation[P: BasePrediction](Wrapper[P]):
    is_numeric: Tensor  # (feature,) whether it comes from a number column
    period: TrainingPeriod | None = None  # these two are None without a time column
    time_trend: TimeTrend | None = None

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        clamped_x, shift, variance = self._extrapolate_time(x)
        bounds = self._feature_bounds
        if bounds is not None and compute_excess(clamped_x, bounds).any():
            clamped_x, range_shift, range_variance = self._range_trend.extrapolate_rows(clamped_x)
            shift = shift + range_shift[:, None]
            variance = variance + range_variance

        prediction = self.base.predict(clamped_x, options._replace(unclamped_x=x))
        is_outside = variance > 0
        if not is_outside.any():
            return prediction
        shifted = self.task.shift_prediction(
            prediction.select_rows(is_outside),
            shift[is_outside],
            variance[is_outside, None],
            self._class_priors,
        )
        return replace_rows(prediction, is_outside, shifted)

    def validate_state(self) -> None:
        feature_count = self.rows.x.shape[1]
        if len(self.is_numeric) != feature_count:
            raise ValueError(f"is_numeric has {len(self.is_numeric)} elements, not {feature_count}")
        if self.period is not None:
            check_indices(self.period.clamped_features, feature_count, "the time feature")

    def _extrapolate_time(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the clamped rows, the shift (row, response or 1) and the added variance (row,)."""
        if self.period is not None and self.time_trend is not None:
            horizon = self.period.compute_horizon(x)
            if horizon.any():
                shift = horizon[:, None] * self.time_trend.slope
                variance = self.time_trend.compute_variance(horizon)
                return self.period.clamp_rows(x, horizon), shift, variance
        zeros = x.new_zeros(len(x), dtype=torch.float64)
        return x, zeros[:, None], zeros

    # These are derived from the training rows on first use, so no file stores them.

    @cached_property
    def _class_priors(self) -> Tensor:
        return (self.rows.weight_per_class / self.rows.weight.sum()).double()

    @cached_property
    def _feature_bounds(self) -> Tensor | None:
        """The minimum and maximum (2, feature), or NaN for a feature that has no range."""
        x = self.rows.x
        if x.shape[1] > MAX_RANGE_FEATURES or len(x) < MIN_RANGE_ROWS:
            return None
        lower = x.nan_to_num(torch.inf).amin(0)
        upper = x.nan_to_num(-torch.inf).amax(0)
        return torch.stack([lower, upper]).where(self.is_numeric & (lower < upper), torch.nan)

    @cached_property
    def _range_trend(self) -> RangeTrend:
        assert self._feature_bounds is not None
        response = self.task.compute_scalar_response(self.rows)
        return fit_range_trend(
            self.rows, response, self._feature_bounds, self.task.follows_linear_trends
        )
